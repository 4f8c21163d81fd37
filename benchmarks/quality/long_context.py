"""Measures the cost of a long context, and the effect of context extension on retrieval.

python -m benchmarks.quality.long_context step [--length 524288]
    One step on a single document.
python -m benchmarks.quality.long_context retrieval
    Key-value retrieval at 256 and 1,024 tokens.
"""

import argparse
import json
import os
import random
import resource
import string
import tempfile
from pathlib import Path

import torch
import transformers

import pluton

KEYS, VALUES = string.ascii_uppercase, string.ascii_lowercase
PADDING, PAIR_COUNT = ".", 8


def run_recipe(directory: Path, recipe: dict[str, object]) -> None:
    os.environ["PLUTON_CACHE"] = str(directory / "cache")
    recipe["stages"] = [
        {"name": "bytes", "kind": "tokenizer", "vocab_size": 266},
        *recipe["stages"],
    ]
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    pluton.run(directory / "recipe.yaml", directory / "out")


def measure_step(directory: Path, length: int) -> None:
    """`trained_tokens` shows whether the sampled sequence lies within the single document."""
    (directory / "one.txt").write_text("".join(random.Random(0).choices(KEYS + " ", k=20 * length)))
    model = {"hidden_size": 16, "layers": 1, "heads": 1, "context": length}
    stage = {"name": "long", "kind": "pretrain", "tokens": length, "batch_size": 1}
    run_recipe(
        directory,
        {"model": model, "sources": {"one": {"data": "one.txt", "held_out": 0}}, "stages": [stage]},
    )
    print((directory / "out/long/metrics.jsonl").read_text(), end="")
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def build_document(rng: random.Random, count: int, gap: int, questions: int) -> str:
    """Returns key-value pairs, padding, and pairs sampled from them. Each byte is one token."""
    pairs = [key + rng.choice(VALUES) for key in rng.sample(KEYS, count)]
    return "".join(pairs) + PADDING * gap + "".join(rng.choices(pairs, k=questions))


@torch.no_grad()
def score_retrieval(model: Path, length: int) -> tuple[float, float]:
    """Returns the retrieval accuracy and loss at the longest gap, computed with transformers."""
    rng = random.Random(length)
    texts = [build_document(rng, PAIR_COUNT, length - 2 * PAIR_COUNT - 2, 1) for _ in range(500)]
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(model)(texts, verbose=False).input_ids
    )
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model)
    logits = torch.cat(
        [hf_model(batch[:, :-1], logits_to_keep=1).logits[:, 0] for batch in tokens.split(50)]
    )
    loss = torch.nn.functional.cross_entropy(logits, tokens[:, -1])
    return float((logits.argmax(-1) == tokens[:, -1]).float().mean()), float(loss)


def measure_retrieval(directory: Path) -> None:
    """The model learns retrieval without a gap first, and then with longer gaps."""
    rng, gaps = random.Random(0), {"near": 0, "short": 240, "long": 1008}
    for name, gap in gaps.items():
        with (directory / f"{name}.jsonl").open("w") as file:
            for _ in range(4_000_000 // (gap // 2 + 44)):
                text = build_document(rng, rng.randint(3, PAIR_COUNT), rng.randint(0, gap), 16)
                print(json.dumps({"text": text}), file=file)
    first_stage = {"tokens": "3M", "batch_size": 4, "schedule": "constant", "weight_decay": 0}
    stages = [
        {"name": "near", "kind": "pretrain", "mix": {"near": 1}} | first_stage,
        {"name": "short", "kind": "pretrain", "mix": {"short": 1}, "tokens": "2M", "batch_size": 8},
        {"name": "long", "kind": "extend", "mix": {"long": 1}, "tokens": "1.5M", "context": 1024},
    ]
    model = {
        "hidden_size": 64,
        "layers": 2,
        "heads": 2,
        "mlp_size": 64,
        "context": 256,
        "tied": False,
    }
    run_recipe(
        directory,
        {"model": model, "sources": {name: f"{name}.jsonl" for name in gaps}, "stages": stages},
    )
    print(json.loads((directory / "out/long/merge.json").read_text()))
    for name in ("short/model", "long/unmerged", "long/model"):
        for length in (256, 1024):
            accuracy, loss = score_retrieval(directory / "out" / name, length)
            print(f"{name} at {length}: retrieved {accuracy:.3f}, loss on the values {loss:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "retrieval"])
    parser.add_argument("--length", type=int, default=2**19)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.what == "step":
            measure_step(Path(directory), arguments.length)
        else:
            measure_retrieval(Path(directory))


if __name__ == "__main__":
    main()
