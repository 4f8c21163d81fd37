"""Samples by inverse CDF in two kernels, which read the logits once. B rows, V vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 2048


@triton.jit
def _load_tile(logits, row, tile, V: tl.constexpr, TILE: tl.constexpr):
    tokens = tile * TILE + tl.arange(0, TILE)
    return tl.load(logits + row.to(tl.int64) * V + tokens, tokens < V, -float("inf")).to(tl.float32)


@triton.jit
def _reduce_tiles(logits, maxima, sums, V: tl.constexpr, TILE: tl.constexpr):
    row, tile = tl.program_id(0), tl.program_id(1)
    values = _load_tile(logits, row, tile, V, TILE)
    tile_max = tl.maximum(tl.max(values, 0), -1e30)  # a grammar can mask a whole tile
    tl.store(maxima + row * tl.num_programs(1) + tile, tile_max)
    tl.store(sums + row * tl.num_programs(1) + tile, tl.sum(tl.exp(values - tile_max), 0))


@triton.jit
def _search(weights, point, SIZE: tl.constexpr):
    """Returns the first index whose cumulative weight exceeds `point`, and the weight before it.

    After rounding no index may do so. Then it is the last that has any weight.
    """
    indices = tl.arange(0, SIZE)
    is_past = (tl.cumsum(weights, 0) > point) & (weights > 0)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    index = tl.min(tl.where(is_past, indices, last), 0)
    return index, tl.sum(tl.where(indices < index, weights, 0.0), 0)


@triton.jit
def _sample(
    logits, maxima, sums, uniforms, tokens, logprobs,
    V: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr, PADDED_TILES: tl.constexpr,
):  # fmt: skip
    row, tiles = tl.program_id(0), tl.arange(0, PADDED_TILES)
    tile_maxima = tl.load(maxima + row * TILES + tiles, tiles < TILES, -float("inf"))
    row_max = tl.max(tile_maxima, 0)
    masses = tl.load(sums + row * TILES + tiles, tiles < TILES, 0.0) * tl.exp(tile_maxima - row_max)
    total, uniform = tl.sum(masses, 0), tl.load(uniforms + row)
    tile, mass_before = _search(masses, uniform * total, PADDED_TILES)
    tile = tl.minimum(tl.where(uniform < 0, tl.argmax(tile_maxima, 0), tile), TILES - 1)
    values = _load_tile(logits, row, tile, V, TILE) - row_max
    index, _ = _search(tl.exp(values), uniform * total - mass_before, TILE)
    index = tl.where(uniform < 0, tl.argmax(values, 0), index)
    value = tl.sum(tl.where(tl.arange(0, TILE) == index, values, 0.0), 0)
    # With NaN logits the token must still be valid, as the next step is already launched.
    tl.store(tokens + row, tl.minimum(tile * TILE + index, V - 1))
    tl.store(logprobs + row, value - tl.log(total))


def sample(logits_BV: Tensor, uniforms_B: Tensor) -> tuple[Tensor, Tensor]:
    """Returns tokens and their log-probs. A negative uniform number selects the argmax."""
    (row_count, vocab_size), logits_BV = logits_BV.shape, logits_BV.contiguous()
    tile_count = triton.cdiv(vocab_size, _TILE_SIZE)
    maxima, sums = (uniforms_B.new_empty(row_count, tile_count) for _ in range(2))
    tokens_B, logprobs_B = (
        torch.empty_like(uniforms_B, dtype=torch.long),
        torch.empty_like(uniforms_B),
    )
    _reduce_tiles[(row_count, tile_count)](logits_BV, maxima, sums, vocab_size, _TILE_SIZE)
    _sample[(row_count,)](
        logits_BV, maxima, sums, uniforms_B, tokens_B, logprobs_B, vocab_size, _TILE_SIZE,
        tile_count, triton.next_power_of_2(tile_count),
    )  # fmt: skip
    return tokens_B, logprobs_B
