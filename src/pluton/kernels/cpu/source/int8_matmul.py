"""int8 matmul. Both operands have one scale per block of 32 inputs, as in GGUF's Q8_0.

The scales are stored in panels, like the quantized values.
"""

import numpy as np

from pluton.kernels.cpu.packed_matrices import INT8_BLOCK_SIZE, TOKENS_PER_PASS
from pluton.kernels.cpu.source.dot_instructions import (
    INPUT_WORDS,
    broadcast_int32,
    dot_bytes,
    prefetch,
    store_bytes,
    store_inputs,
    to_float32,
)
from pluton.kernels.cpu.source.panel_matmul import (
    get_prefetch_address,
    get_task_range,
    prefetch_ahead,
)
from pluton.kernels.cpu.source.vectors import (
    CACHE_LINE_WORDS,
    PANEL_LANES,
    ROUNDING_BIAS,
    Ptr,
    Vec,
    allocate_scratch,
    inline_jit,
    jit_function,
    load,
    load_scalar,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    zeros,
)

WORDS_PER_BLOCK = INT8_BLOCK_SIZE // 4
_INPUT_BLOCK_WORDS = WORDS_PER_BLOCK * INPUT_WORDS  # words per block of inputs
ZERO_POINT = 128  # added to weights, since the instruction requires one unsigned operand
_SCALE_FACTOR = (1 + 2**-7) / 127  # includes a margin for rounding the scale to bf16


@inline_jit
def _quantize_block(row: Ptr, size: int, block: int, scale: Ptr) -> Vec:
    """Stores the block's scale, and returns the quantized values in each lane's lowest bits."""
    like = zeros(INT8_BLOCK_SIZE)
    values = load(row + block * INT8_BLOCK_SIZE, like, size - block * INT8_BLOCK_SIZE)
    # The sum is 0 for finite values, and otherwise propagates NaN to the result.
    abs_max = reduce_max(maximum(values, 0.0 - values)) + reduce_sum(values * 0.0)
    store(scale, like + (abs_max * np.float32(_SCALE_FACTOR) + np.float32(1e-30)), 1)
    return values * (np.float32(1) / load_scalar(scale)) + ROUNDING_BIAS


@inline_jit
def quantize_weights(first: int, last: int, rows: Ptr, size: int, codes: Ptr, scales: Ptr) -> None:
    blocks, words = (
        (size + INT8_BLOCK_SIZE - 1) // INT8_BLOCK_SIZE,
        allocate_scratch(np.int32, WORDS_PER_BLOCK),
    )
    for row in range(first, last):
        panel, lane = divmod(row, PANEL_LANES)
        for block in range(blocks):
            offset = (panel * blocks + block) * PANEL_LANES
            store_bytes(
                words,
                _quantize_block(rows + row * size, size, block, scales + offset + lane)
                + ZERO_POINT,
            )
            for word in range(WORDS_PER_BLOCK):
                codes[offset * WORDS_PER_BLOCK + word * PANEL_LANES + lane] = words[word]


@inline_jit
def _multiply_one_row(
    out: Ptr, count: int, blocks: int, codes: Ptr, scales: Ptr, initial_sums: Ptr,
    weights: Ptr, weight_scales: Ptr,
) -> None:  # fmt: skip
    sums = like = zeros(PANEL_LANES)
    for block in range(blocks):
        int_sums = broadcast_int32(initial_sums[block], like)
        for word in range(block * WORDS_PER_BLOCK, (block + 1) * WORDS_PER_BLOCK):
            prefetch_ahead(weights + word * PANEL_LANES)
            int_sums = dot_bytes(int_sums, codes + word * INPUT_WORDS, weights + word * PANEL_LANES)
        scale = load(weight_scales + block * PANEL_LANES, like, PANEL_LANES)
        sums = sums + to_float32(int_sums) * scale * scales[block]
    store(out, sums, count)


@inline_jit
def _multiply_four_rows(
    out: Ptr, count: int, blocks: int, codes: Ptr, scales: Ptr, initial_sums: Ptr,
    weights: Ptr, weight_scales: Ptr, outputs: int, last: int, prefetch_address: Ptr,
) -> None:  # fmt: skip
    """Computes four rows. Indices past `last` are clamped to it."""
    r1, r2, r3 = min(1, last), min(2, last), min(3, last)
    s0 = s1 = s2 = s3 = like = zeros(PANEL_LANES)
    for b0 in range(blocks):
        b1, b2, b3 = r1 * blocks + b0, r2 * blocks + b0, r3 * blocks + b0
        i0, i1 = broadcast_int32(initial_sums[b0], like), broadcast_int32(initial_sums[b1], like)
        i2, i3 = broadcast_int32(initial_sums[b2], like), broadcast_int32(initial_sums[b3], like)
        for word in range(WORDS_PER_BLOCK):
            weight_row, input_word = (
                weights + (b0 * WORDS_PER_BLOCK + word) * PANEL_LANES,
                codes + word * INPUT_WORDS,
            )
            prefetch(prefetch_address + (b0 * WORDS_PER_BLOCK + word) * CACHE_LINE_WORDS)
            i0, i1 = (
                dot_bytes(i0, input_word + b0 * _INPUT_BLOCK_WORDS, weight_row),
                dot_bytes(i1, input_word + b1 * _INPUT_BLOCK_WORDS, weight_row),
            )
            i2, i3 = (
                dot_bytes(i2, input_word + b2 * _INPUT_BLOCK_WORDS, weight_row),
                dot_bytes(i3, input_word + b3 * _INPUT_BLOCK_WORDS, weight_row),
            )
        scale = load(weight_scales + b0 * PANEL_LANES, like, PANEL_LANES)
        s0, s1 = s0 + to_float32(i0) * scale * scales[b0], s1 + to_float32(i1) * scale * scales[b1]
        s2, s3 = s2 + to_float32(i2) * scale * scales[b2], s3 + to_float32(i3) * scale * scales[b3]
    store(out, s0, count)
    store(out + r1 * outputs, s1, count)
    store(out + r2 * outputs, s2, count)
    store(out + r3 * outputs, s3, count)


@jit_function
def _multiply_tile(
    out: Ptr, inputs: Ptr, rows: int, size: int, outputs: int, first: int, last: int,
    weights: Ptr, weight_scales: Ptr,
) -> None:  # fmt: skip
    """Computes the output columns from `first` to `last`."""
    blocks = (size + INT8_BLOCK_SIZE - 1) // INT8_BLOCK_SIZE
    words, codes = (
        blocks * WORDS_PER_BLOCK,
        allocate_scratch(np.int32, rows * blocks * _INPUT_BLOCK_WORDS),
    )
    scales, starts = (
        allocate_scratch(np.float32, rows * blocks),
        allocate_scratch(np.int32, rows * blocks),
    )
    for row in range(rows):
        for block in range(blocks):
            offset = row * blocks + block
            shifted = _quantize_block(inputs + row * size, size, block, scales + offset)
            store_inputs(codes + offset * _INPUT_BLOCK_WORDS, shifted)
            starts[offset] = -ZERO_POINT * reduce_sum(
                shifted - ROUNDING_BIAS
            )  # cancels the weights' zero point
    for column in range(first, last, PANEL_LANES):
        panel = weights + column * words, weight_scales + column * blocks
        for row in range(0, rows, 4):
            target, offset = out + row * outputs + column, row * blocks
            row_arguments = codes + offset * _INPUT_BLOCK_WORDS, scales + offset, starts + offset
            arguments = target, outputs - column, blocks, *row_arguments, *panel
            if row == rows - 1:
                _multiply_one_row(*arguments)
            else:
                prefetch_address = get_prefetch_address(panel[0], words, row)
                _multiply_four_rows(*arguments, outputs, rows - 1 - row, prefetch_address)


@inline_jit
def multiply(
    first: int, last: int, out: Ptr, inputs: Ptr, rows: int, size: int, outputs: int,
    partition_count: int,
    weights: Ptr, scales: Ptr,
) -> None:  # fmt: skip
    for task in range(first, last):
        row, start, stop = get_task_range(task, partition_count, outputs)
        row_arguments = out + row * outputs, inputs + row * size, min(TOKENS_PER_PASS, rows - row)
        _multiply_tile(*row_arguments, size, outputs, start, stop, weights, scales)
