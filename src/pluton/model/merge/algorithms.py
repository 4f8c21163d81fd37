"""Merges models' weights a tensor at a time."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pluton.model.merge.settings import MergeSettings
from pluton.model.weights import WeightReader, open_stored_weights

_MAX_SLERP_COSINE = 0.9995  # above this cosine, SLERP falls back to linear interpolation


def merge_linear(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Averages deltas from the first tensor, so that values equal in all models stay exact."""
    merged = tensors[0].clone()
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        merged.add_(tensor - tensors[0], alpha=weight)
    return merged


def merge_slerp(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    first, second = tensors
    norm_product = float(_dot(first, first) * _dot(second, second)) ** 0.5
    cosine = _dot(first, second) / norm_product if norm_product else 1.0
    if abs(cosine) > _MAX_SLERP_COSINE:
        return merge_linear(tensors, weights)
    angle = math.acos(cosine)
    coefficients = [math.sin(weight * angle) / math.sin(angle) for weight in weights]
    return (first * coefficients[0]).add_(second, alpha=coefficients[1])


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum(-1).sum(dtype=torch.float64))


def merge_ties(
    tensors: Sequence[Tensor], weights: Sequence[float], base: Tensor, density: float
) -> Tensor:
    """TIES: keeps each model's largest deltas, and averages those with the dominant sign."""
    deltas = []
    for tensor, weight in zip(tensors, weights, strict=True):
        delta = tensor - base
        if dropped := delta.numel() - math.ceil(density * delta.numel()):
            threshold = delta.abs().flatten().kthvalue(dropped + 1).values
            delta.masked_fill_(delta.abs() < threshold, 0)
        deltas.append(delta.mul_(weight))
    sign = sum(deltas[1:], deltas[0]).sign()
    total, weight_sums = torch.zeros_like(base), torch.zeros_like(base)
    for delta, weight in zip(deltas, weights, strict=True):
        agrees = delta * sign > 0
        total.add_(delta * agrees)
        weight_sums.add_(agrees, alpha=weight)
    return total.div_(weight_sums.masked_fill_(weight_sums == 0, 1)).add_(base)


def merge_weights(
    directories: Sequence[Path], settings: MergeSettings, base: Path | None
) -> WeightReader:
    models, weights = (
        [open_stored_weights(directory) for directory in directories],
        settings.get_normalized_weights(),
    )
    read_base = open_stored_weights(base) if base else None
    if 1 in weights and settings.method != "ties":
        return models[weights.index(1)]

    def read_merged(name: str) -> Tensor:
        tensors = [read(name).float() for read in models]
        if read_base:
            return merge_ties(tensors, weights, read_base(name).float(), settings.density)
        method: Callable[..., Tensor] = merge_slerp if settings.method == "slerp" else merge_linear
        return method(tensors, weights)

    return read_merged
