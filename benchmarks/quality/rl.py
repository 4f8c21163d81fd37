"""Checks that asynchronous RL, RLHF and the length penalty have their intended effects.

python -m benchmarks.quality.rl parity    held-out reward, on-policy and asynchronous, 3 seeds
python -m benchmarks.quality.rl rlhf      a reward model's held-out score, before and after
python -m benchmarks.quality.rl length    reasoning's length, with and without the penalty
"""

import argparse
import json
import random
import statistics
import tempfile
from itertools import permutations
from pathlib import Path
from typing import Any

import pluton
from benchmarks.common.workloads import read_public_rows, read_rows_file, write_jsonl
from benchmarks.cpu.runner import SMOL

Rows = list[dict[str, Any]]


def run_recipe(directory: Path, name: str, recipe: dict[str, Any]) -> tuple[Any, Rows]:
    """Returns the run's result and the last stage's metrics."""
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    result = pluton.run(directory / "recipe.yaml", directory / name)
    return result, read_rows_file(directory / name / recipe["stages"][-1]["name"] / "metrics.jsonl")


def train_random_guesser(directory: Path, reasons: bool) -> str:
    """Trains a tiny model to answer "the largest of three digits" with a random one of them."""
    rng, triples = random.Random(0), list(permutations("0123456789", 3))
    rng.shuffle(triples)
    tasks = [{"prompt": " ".join(triple), "answer": max(triple)} for triple in triples]
    write_jsonl(directory / "test.jsonl", tasks[:200])
    write_jsonl(directory / "train.jsonl", tasks[200:])
    chats = [
        {"prompt": task["prompt"], "response": rng.choice(task["prompt"].split())}
        | ({"reasoning": "hm " * rng.randint(1, 8)} if reasons else {})
        for task in tasks[200:] * 8
    ]
    write_jsonl(directory / "chats.jsonl", chats)
    write_jsonl(directory / "text.jsonl", [{"text": task["prompt"]} for task in tasks])
    stages = [
        {"name": "bytes", "kind": "tokenizer", "vocab_size": 266, "data": "text.jsonl"},
        {"name": "sft", "kind": "sft", "data": "chats.jsonl", "lr": 3e-3, "epochs": 3},
    ]
    model = {"hidden_size": 64, "layers": 2, "heads": 4, "context": 256}
    recipe = {"model": model, "precision": "fp32", "stages": stages}
    return str(run_recipe(directory, "guesser", recipe)[0].model)


def build_largest_digit_recipe(
    model: str, seed: int, rewards: Rows, **changes: Any
) -> dict[str, Any]:
    held_out = {"env": "math", "data": "test.jsonl", "temperature": 1, "max_new_tokens": 40}
    stage = {"name": "rl", "kind": "rl", "steps": 100, "lr": 5e-4, "max_new_tokens": 40}
    stage |= {"envs": {"env": "math", "data": "train.jsonl", "rewards": rewards}, "group_size": 8}
    recipe = {"model": model, "seed": seed, "precision": "fp32", "evals": [held_out]}
    return recipe | {"stages": [stage | changes]}


def check_async_parity(directory: Path) -> None:
    model = train_random_guesser(directory, reasons=False)
    for max_lag in (0, 1):
        scores = []
        for seed in range(3):
            recipe = build_largest_digit_recipe(model, seed, [], max_lag=max_lag)
            result, metrics = run_recipe(directory, f"lag-{max_lag}-{seed}", recipe)
            before, after = (entry.score.score for entry in result.scores)
            lag = statistics.fmean(step_metrics["lag"] for step_metrics in metrics)
            print(f"max_lag {max_lag}, seed {seed}: {before:.3f} to {after:.3f}, lag {lag:.2f}")
            scores.append(after)
        print(f"  mean {statistics.fmean(scores):.3f}, std {statistics.stdev(scores):.3f}")


def check_length_penalty(directory: Path) -> None:
    model = train_random_guesser(directory, reasons=True)
    for rewards in ([], [{"kind": "reasoning_length"}]):
        result, metrics = run_recipe(
            directory, f"length-{len(rewards)}", build_largest_digit_recipe(model, 0, rewards)
        )
        first, last = (
            statistics.fmean(step_metrics["reasoning_length"] for step_metrics in part)
            for part in (metrics[:3], metrics[-10:])
        )
        before, after = (entry.score.score for entry in result.scores)
        print(f"{rewards}: {first:.1f} to {last:.1f} tokens, held out {before:.3f} to {after:.3f}")


def check_rlhf(directory: Path) -> None:
    rows = read_public_rows("judge/halueval_qa.jsonl")
    pairs = [
        {"prompt": r["question"], "chosen": r["right_answer"], "rejected": r["hallucinated_answer"]}
        for r in rows
    ]
    for name, part in {
        "pairs": pairs[:192],
        "prompts": pairs[192:-64],
        "held": pairs[-64:],
    }.items():
        write_jsonl(directory / f"{name}.jsonl", part)
    env = {"env": "chat", "rewards": {"kind": "model", "model": "@rm"}}
    model = {"name": "rm", "kind": "reward_model", "data": "pairs.jsonl", "batch_size": 16}
    stage = {"name": "rl", "kind": "rl", "envs": env | {"data": "prompts.jsonl"}, "steps": 20}
    stage |= {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 24, "max_lag": 1}
    stages = [model | {"validation": "held.jsonl", "lr": 5e-5}, stage | {"lr": 3e-5, "kl": 0.05}]
    evals = [env | {"data": "held.jsonl", "max_new_tokens": 24}]
    result, metrics = run_recipe(
        directory, "rlhf", {"model": SMOL, "evals": evals, "stages": stages}
    )
    print((directory / "rlhf/rm/metrics.jsonl").read_text().splitlines()[-1])
    print(
        *result.scores,
        f"length {metrics[0]['length']:.1f} to {metrics[-1]['length']:.1f}",
        sep="\n",
    )


if __name__ == "__main__":
    checks = {"parity": check_async_parity, "rlhf": check_rlhf, "length": check_length_penalty}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as scratch:
        checks[parser.parse_args().check](Path(scratch))
