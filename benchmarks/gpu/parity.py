"""Numerical parity checks on a GPU, with random weights at a real shape and no download.

An error whose name starts with `peer` is between transformers in the same precision and
transformers in fp32. It shows the error from rounding alone.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.support import (
    SMALL,
    TINY,
    GpuItem,
    GpuMetrics,
    autocast,
    build_parser,
    build_random_model,
    build_unmasked_sample,
    convert_to_transformers,
    main,
    run_concurrently,
    sample_random_tokens,
)
from pluton.core.policy import SamplingParams
from pluton.core.samples import build_samples_from_turns
from pluton.device import Device
from pluton.engine.engine import Engine
from pluton.model.weights import get_storage_layout
from pluton.train.checkpoints import CheckpointManager
from pluton.train.loss import nll_loss
from pluton.train.settings import TrainSettings
from pluton.train.trainer import Trainer

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def assert_within_tolerance(device: Device, **gaps: float) -> GpuMetrics:
    tolerance = TOLERANCE[device.dtype]
    if not all(gap < tolerance for name, gap in gaps.items() if not name.startswith("peer")):
        raise AssertionError(f"{gaps} is not within {tolerance}")
    return gaps


def compute_max_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu() - expected.cpu()).abs().max())


def compute_peer_logprobs(peer: Any, tokens: list[int]) -> Tensor:
    """Returns the log-probs over the vocabulary at each position."""
    return peer(torch.tensor([tokens], device=peer.device)).logits[0].float().log_softmax(-1)


def check_packing(shape: str, device: Device) -> GpuMetrics:
    """Compares packed prefix trees with transformers in fp32, one sample at a time."""
    model, rng = build_random_model(shape, device), random.Random(0)
    peer, names = convert_to_transformers(model), get_storage_layout(model.config)
    sequences = [sample_random_tokens(rng, 300)]
    for _ in range(11):
        prefix = rng.choice(sequences)
        sequences.append(
            prefix[: rng.randint(0, len(prefix))] + sample_random_tokens(rng, rng.randint(2, 400))
        )
    samples = [build_unmasked_sample(tokens) for tokens in sequences]

    def run_peer_pass(precision: Device) -> tuple[Tensor, list[Tensor]]:
        peer.zero_grad()
        logprobs = []
        for tokens in sequences:
            with autocast(precision):
                target_logprobs = compute_peer_logprobs(peer, tokens)[
                    range(len(tokens) - 1), tokens[1:]
                ]
            (-target_logprobs.sum() / sum(sample.trained_tokens for sample in samples)).backward()
            logprobs.append(target_logprobs.detach())
        return torch.cat(logprobs), [peer.get_parameter(name).grad for name in names]

    expected, expected_grads = run_peer_pass(Device(device.torch_device, torch.float32))

    def compute_gradient_error(grads: list[Tensor]) -> float:
        pairs = zip(grads, expected_grads, strict=True)
        return float(
            torch.stack(
                [
                    (actual_value - expected_grad).norm() / expected_grad.norm()
                    for actual_value, expected_grad in pairs
                ]
            ).max()
        )

    rounded, rounded_grads = run_peer_pass(device)
    gaps = {"peer_logprob": compute_max_error(rounded, expected)}
    gaps["peer_gradient"] = compute_gradient_error(rounded_grads)
    for name, recompute, max_tokens in (
        ("gradient", False, None),
        ("gradient_recomputed", True, None),
        ("gradient_in_small_packs", False, 600),
    ):
        settings = TrainSettings(activation_checkpointing=recompute, micro_batch_tokens=max_tokens)
        Trainer(model, settings).backward(samples, nll_loss)
        gaps[name] = compute_gradient_error(
            [model.get_parameter(actual_value).grad for [actual_value] in names.values()]
        )
    actual = Trainer(model, TrainSettings()).compute_logprobs(samples).split_by_sample()
    gaps["logprob"] = compute_max_error(torch.cat([values[1:] for values in actual]), expected)
    return assert_within_tolerance(device, **gaps)


def check_sampler(shape: str, device: Device) -> GpuMetrics:
    """Compares logprobs with the trainer's, across a weight update, at batch sizes 76 to 1."""
    model, rng = build_random_model(shape, device), random.Random(0)
    shared = sample_random_tokens(rng, 700)
    prompts = [shared + sample_random_tokens(rng, n) for n in (0, 0, 5, 40)] + [
        sample_random_tokens(rng, 30)
    ]
    prompts += [shared[:500] + sample_random_tokens(rng, n % 3) for n in range(70)]
    prompts.append(
        sample_random_tokens(rng, 1500 if shape == TINY else 12_000)
    )  # prefilled in chunks
    trainer, engine = Trainer(model, TrainSettings(), temperature=0.8), Engine(model, str)
    gaps = {}
    for name in ("logprob", "logprob_after_update"):
        completions = run_concurrently(
            engine.generate(prompt, SamplingParams(2 + i // 2, 0.8, seed=i))
            for i, prompt in enumerate(prompts)
        )
        engine.release_kv_cache()
        turns = [(p, c.tokens, c.logprobs) for p, c in zip(prompts, completions, strict=True)]
        samples = [build_samples_from_turns([turn])[0] for turn in turns]
        sampled = torch.tensor(
            [value for sample in samples for value in sample.extras["sampled_logprobs"]]
        )
        gaps[name] = compute_max_error(trainer.compute_logprobs(samples).flat, sampled)
        trainer.step(samples[:4], nll_loss, 1e-4)
        engine.load_weights(model, 1)
    return assert_within_tolerance(device, **gaps)


@torch.no_grad()
def check_scores(shape: str, device: Device) -> GpuMetrics:
    """Compares `score_next` on a judge-like prefix tree with transformers in fp32."""
    model, rng = build_random_model(shape, device), random.Random(0)
    peer, engine = convert_to_transformers(model), Engine(model, str)
    rubric, candidates = sample_random_tokens(rng, 400), sample_random_tokens(rng, 5)
    prefixes = [rubric + sample_random_tokens(rng, length) for length in (100, 257, 600)]
    prompts = [
        [7],
        *(prefix + sample_random_tokens(rng, 6) for prefix in prefixes for _ in range(4)),
    ]
    actual = torch.tensor(
        run_concurrently(engine.score_next(prompt, candidates) for prompt in prompts)
    )

    def compute_peer_scores() -> Tensor:
        return torch.stack(
            [compute_peer_logprobs(peer, prompt)[-1, candidates] for prompt in prompts]
        )

    expected = compute_peer_scores()
    with autocast(device):
        rounded = compute_peer_scores()
    return assert_within_tolerance(
        device,
        peer_logprob=compute_max_error(rounded, expected),
        logprob=compute_max_error(actual, expected),
    )


def check_resume(shape: str, device: Device) -> GpuMetrics:
    rng = random.Random(0)
    prefix = sample_random_tokens(rng, 200)
    samples = [build_unmasked_sample(prefix + sample_random_tokens(rng, 100)) for _ in range(8)]
    first, second = (Trainer(build_random_model(shape, device), TrainSettings()) for _ in range(2))
    first.step(samples, nll_loss, 1e-4)
    with tempfile.TemporaryDirectory() as directory:
        CheckpointManager(Path(directory), first).save(1, {})
        CheckpointManager(Path(directory), second).restore()
    for trainer in (first, second) * 2:
        trainer.step(samples, nll_loss, 1e-4)
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    if mismatch_count := sum(
        int((weight != resumed_weight).sum()) for weight, resumed_weight in pairs
    ):
        raise AssertionError(f"{mismatch_count} weights differ")
    return {"different_weights": 0}


if __name__ == "__main__":
    checks = {"packing": check_packing, "sampler": check_sampler, "scores": check_scores}
    items = [GpuItem(*check, SMALL, p) for p in ("bf16", "fp32") for check in checks.items()]
    items.append(GpuItem("resume", check_resume, SMALL, "bf16"))
    main(build_parser(__doc__).parse_args(), items)
