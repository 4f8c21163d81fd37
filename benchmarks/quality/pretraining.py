"""Compares Pluton's pre-training loss with that of transformers' Trainer in twice the time.

    PLUTON_DATA=DIR python -m benchmarks.quality.pretraining [--seconds 180]

A short trial measures each side's speed. Each then runs as many steps as fit its time, at three
learning rates: the Trainer gets `--seconds`, and Pluton half. One function scores all models.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.cpu.items import pretraining
from benchmarks.cpu.runner import BenchmarkRunner, Options
from pluton.core.samples import Sample

TRIAL_STEPS, WARM_UP_STEPS = 25, 5
TRAIN_PLUTON = partial(pretraining.measure_pluton, optimizer="muon")
TRAIN_HF = partial(pretraining.measure_hf_trainer, **pretraining.FASTEST_TRAINER)
SIDES = {  # the training function, the fraction of the time, and the learning rates
    "Pluton": (TRAIN_PLUTON, 0.48, (0.005, 0.01, 0.02)),
    "Trainer": (TRAIN_HF, 1, (1e-3, 2e-3, 4e-3)),
}


@torch.no_grad()
def compute_validation_loss(model: Path, held_out: list[list[Sample]]) -> float:
    """Returns the mean loss over the sources, with each document evaluated separately."""
    hf_model, losses = (
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        [],
    )
    for samples in held_out:
        rows = [torch.tensor([list(sample.tokens)]) for sample in samples]
        total = sum(float(hf_model(row, labels=row).loss) * (row.shape[1] - 1) for row in rows)
        losses.append(total / sum(sample.trained_tokens for sample in samples))
    return sum(losses) / len(losses)


def compare_losses(bench: BenchmarkRunner, seconds: float) -> None:
    model = pretraining.build_small_model_spec(bench.create_trial("tokenizer"))
    corpora = pretraining.load_corpora(Path(model["tokenizer"]), bench.options.offset)
    held_out = [
        corpus.get_validation_samples(pretraining.SEQUENCE_LENGTH, 4096) for corpus in corpora
    ]
    for side, (train, time_fraction, learning_rates) in SIDES.items():
        trial_metrics = train(bench.create_trial(side), model, TRIAL_STEPS, WARM_UP_STEPS)
        steps = max(
            1, int(time_fraction * seconds * trial_metrics["steps"] / trial_metrics["seconds"])
        )
        for lr in learning_rates:
            metrics = train(bench.create_trial(side), model, steps, 0, lr=lr)
            print(
                f"{side}, lr {lr}: {steps} steps in {metrics['seconds']:.0f} s "
                f"({metrics['whole_seconds']:.0f} s in all), "
                f"loss {compute_validation_loss(metrics['folder'], held_out):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--tiny", action="store_true", help="test the script on tiny inputs")
    arguments = parser.parse_args()
    options = Options(tiny=arguments.tiny, tiny_inputs=arguments.tiny)
    with tempfile.TemporaryDirectory() as scratch:
        compare_losses(BenchmarkRunner(options, Path(scratch)), arguments.seconds)
