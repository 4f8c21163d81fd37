"""Samples one token per row, from that row's random number. B rows, V vocabulary.

On CUDA nothing here waits for the device.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from pluton.core.errors import RunError
from pluton.core.policy import SamplingParams
from pluton.device import copy_to_device
from pluton.kernels.verification import assert_matches, verify_kernel

# Maps logits and uniform numbers (negative means greedy) to tokens and log-probs.
type Sampler = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_INITIAL_NUCLEUS_SIZE = 128
_SAMPLING_BLOCK_SIZE = 256


class NonFiniteLogitsError(RunError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The model's logits are not finite. Its weights are broken or have diverged."
        )


def sample_tokens(
    logits_BV: Tensor, settings: Sequence[SamplingParams], uniforms_B: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns tokens and log-probs. The logits have already been divided by the temperature."""
    rows_by_truncation: dict[tuple[int, float], list[int]] = {}
    for row, sampling in enumerate(settings):
        truncation = (sampling.top_k, sampling.top_p) if sampling.temperature else (0, 1)
        rows_by_truncation.setdefault(truncation, []).append(row)

    def sample(
        logits_BV: Tensor, uniforms_B: Tensor, top_k: int, top_p: float
    ) -> tuple[Tensor, Tensor]:
        if top_k or top_p < 1:
            return _sample_truncated(logits_BV, uniforms_B, top_k, top_p)
        return _select_sampler(logits_BV.device, logits_BV.dtype, logits_BV.shape[1])(
            logits_BV, uniforms_B
        )

    if len(rows_by_truncation) == 1:
        return sample(logits_BV, uniforms_B, *next(iter(rows_by_truncation)))
    tokens_B, logprobs_B = (
        torch.empty_like(uniforms_B, dtype=torch.long),
        torch.empty_like(uniforms_B),
    )
    for truncation, row_list in rows_by_truncation.items():
        rows = copy_to_device(torch.tensor(row_list), logits_BV.device)
        tokens_B[rows], logprobs_B[rows] = sample(logits_BV[rows], uniforms_B[rows], *truncation)
    return tokens_B, logprobs_B


def reference_sample(logits_BV: Tensor, uniforms_B: Tensor) -> tuple[Tensor, Tensor]:
    probabilities_BV, uniforms_B1 = logits_BV.softmax(-1, dtype=torch.float32), uniforms_B[:, None]
    is_greedy_B1 = uniforms_B1 < 0
    tokens_B1 = torch.zeros_like(is_greedy_B1, dtype=torch.long)
    if not is_greedy_B1.all():
        tokens_B1 = _sample_by_blocks(probabilities_BV, uniforms_B1.clamp(min=0))
    if is_greedy_B1.any():
        tokens_B1 = probabilities_BV.max(-1, keepdim=True).indices.where(is_greedy_B1, tokens_B1)
    return tokens_B1[:, 0], probabilities_BV.gather(1, tokens_B1).log()[:, 0]


def check_sampler(sampler: Sampler, device: torch.device, dtype: torch.dtype, size: int) -> None:
    generator = torch.Generator().manual_seed(0)
    # With few likely tokens, rounding cannot change the sampled token.
    logits_BV = torch.randn(6, size, generator=generator) - 40
    logits_BV.scatter_(
        1, torch.randint(size, (6, 8), generator=generator), torch.arange(48.0).view(6, 8) / 4
    )
    logits_BV[:, 0] = -torch.inf
    inputs = logits_BV.to(device, dtype), torch.tensor([-1, 0.1, 0.3, 0.5, 0.7, 0.9], device=device)
    (tokens_B, logprobs_B), expected = sampler(*inputs), reference_sample(*inputs)
    if not torch.equal(tokens_B, expected[0]):
        raise AssertionError(f"it sampled {tokens_B.tolist()}, expected {expected[0].tolist()}")
    assert_matches(logprobs_B, expected[1], torch.float32)


@cache
def _select_sampler(device: torch.device, dtype: torch.dtype, vocab_size: int) -> Sampler:
    def load_sampler() -> Sampler:
        return importlib.import_module("pluton.kernels.cuda.sampling").sample

    def check() -> None:
        check_sampler(load_sampler(), device, dtype, vocab_size)

    if device.type == "cuda" and verify_kernel("sampling", device, (dtype, vocab_size), check):
        return load_sampler()
    return reference_sample


def _sample_truncated(
    logits_BV: Tensor, uniforms_B: Tensor, top_k: int, top_p: float
) -> tuple[Tensor, Tensor]:
    probabilities_BN, candidates_BN = _apply_top_k_top_p(
        logits_BV.softmax(-1, dtype=torch.float32), top_k, top_p
    )
    indices_B1 = _sample_inverse_cdf(probabilities_BN, uniforms_B[:, None])
    logprobs_B = (probabilities_BN.gather(1, indices_B1)[:, 0] / probabilities_BN.sum(-1)).log()
    return candidates_BN.gather(1, indices_B1)[:, 0], logprobs_B


def _sample_inverse_cdf(weights_BV: Tensor, uniforms_B1: Tensor) -> Tensor:
    cumulative_BV = weights_BV.cumsum(-1)
    total_B1 = cumulative_BV[:, -1:]
    # Strictly below the total, or rounding could land on a token of no weight.
    threshold_B1 = torch.minimum(
        uniforms_B1 * total_B1, total_B1.nextafter(torch.zeros_like(total_B1))
    )
    return torch.searchsorted(cumulative_BV, threshold_B1, right=True).clamp_(
        max=weights_BV.shape[1] - 1
    )


def _sample_by_blocks(weights_BV: Tensor, uniforms_B1: Tensor) -> Tensor:
    """Samples one of N blocks, then one of its S tokens, because a long cumsum is slow."""
    if padding := -weights_BV.shape[1] % _SAMPLING_BLOCK_SIZE:
        weights_BV = functional.pad(weights_BV, (0, padding))
    weights_BNS = weights_BV.unflatten(1, (-1, _SAMPLING_BLOCK_SIZE))
    masses_BN = weights_BNS.sum(-1)
    block_B1 = _sample_inverse_cdf(masses_BN, uniforms_B1)
    cumulative_BN = masses_BN.cumsum(-1)
    excess_B1 = cumulative_BN.gather(1, block_B1) - uniforms_B1 * cumulative_BN[:, -1:]
    block_uniforms_B1 = (1 - excess_B1 / masses_BN.gather(1, block_B1)).clamp_(min=0)
    weights_BS = weights_BNS.take_along_dim(block_B1[:, :, None], 1)[:, 0]
    tokens_B1 = block_B1 * _SAMPLING_BLOCK_SIZE + _sample_inverse_cdf(weights_BS, block_uniforms_B1)
    return tokens_B1.clamp_(max=weights_BV.shape[1] - padding - 1)


def _apply_top_k_top_p(probabilities_BV: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Applies top-k, then top-p. Returns the probabilities (0 if excluded) and their tokens."""
    vocab_size = probabilities_BV.shape[1]
    # Sorting the full vocabulary is slow on a CPU, and the nucleus is nearly always small. On CUDA,
    # checking its size would synchronize with the device.
    size = top_k or (_INITIAL_NUCLEUS_SIZE if probabilities_BV.is_cpu else vocab_size)
    top_probabilities, tokens = probabilities_BV.topk(min(size, vocab_size))
    while not top_k and size < vocab_size and top_probabilities.sum(-1).min() < top_p:
        size *= 16
        top_probabilities, tokens = probabilities_BV.topk(min(size, vocab_size))
    min_mass = top_p * top_probabilities.sum(-1, keepdim=True) if top_k else top_p
    return top_probabilities.masked_fill(
        top_probabilities.cumsum(-1) - top_probabilities >= min_mass, 0
    ), tokens
