"""Matmul with a weight matrix packed in panels of `PANEL_LANES` rows."""

from pluton.kernels.cpu.packed_matrices import TOKENS_PER_PASS
from pluton.kernels.cpu.source.attention_blocks import copy_to_lane
from pluton.kernels.cpu.source.dot_instructions import (
    as_words,
    dot,
    get_elements_per_word,
    prefetch,
)
from pluton.kernels.cpu.source.vectors import (
    CACHE_LINE_WORDS,
    PANEL_LANES,
    Ptr,
    inline_jit,
    store,
    zeros,
)

_PREFETCH_DISTANCE = 1024  # words


@inline_jit
def prefetch_ahead(words: Ptr) -> None:
    """Prefetches for a single input row, which reads each word once."""
    for line in range(0, PANEL_LANES, CACHE_LINE_WORDS):
        prefetch(words + line + _PREFETCH_DISTANCE)


@inline_jit
def get_prefetch_address(panel: Ptr, words: int, row: int) -> Ptr:
    """Returns the part of the next panel that these rows prefetch, one cache line per word."""
    return panel + words * (PANEL_LANES + row // 4 * CACHE_LINE_WORDS % PANEL_LANES)


@inline_jit
def get_task_range(task: int, partition_count: int, outputs: int) -> tuple[int, int, int]:
    """Returns the first row and the column range of a task: a row tile and a range of panels."""
    panels, partition = (outputs + PANEL_LANES - 1) // PANEL_LANES, task % partition_count
    start, stop = partition * panels // partition_count, (partition + 1) * panels // partition_count
    return task // partition_count * TOKENS_PER_PASS, start * PANEL_LANES, stop * PANEL_LANES


@inline_jit
def pack_weights(first: int, last: int, rows: Ptr, size: int, weights: Ptr) -> None:
    for row in range(first, last):
        panel, lane = divmod(row, PANEL_LANES)
        copy_to_lane(
            weights + panel * PANEL_LANES * size, PANEL_LANES, lane, rows + row * size, size
        )


@inline_jit
def _multiply_one_row(out: Ptr, count: int, row: Ptr, size: int, panel: Ptr) -> None:
    sums = zeros(PANEL_LANES)
    for offset in range(0, size, get_elements_per_word(panel)):
        prefetch_ahead(as_words(panel + offset * PANEL_LANES))
        sums = dot(sums, row + offset, panel + offset * PANEL_LANES)
    store(out, sums, count)


@inline_jit
def _multiply_four_rows(
    out: Ptr,
    count: int,
    row: Ptr,
    size: int,
    panel: Ptr,
    outputs: int,
    last: int,
    prefetch_address: Ptr,
) -> None:
    """Computes four rows. Indices past `last` are clamped to it."""
    r1, r2, r3 = min(1, last), min(2, last), min(3, last)
    s0 = s1 = s2 = s3 = zeros(PANEL_LANES)
    for word in range(size // get_elements_per_word(panel)):
        input_word, weight_row = (
            row + word * get_elements_per_word(panel),
            panel + word * get_elements_per_word(panel) * PANEL_LANES,
        )
        prefetch(prefetch_address + word * CACHE_LINE_WORDS)
        s0, s1 = dot(s0, input_word, weight_row), dot(s1, input_word + r1 * size, weight_row)
        s2, s3 = (
            dot(s2, input_word + r2 * size, weight_row),
            dot(s3, input_word + r3 * size, weight_row),
        )
    store(out, s0, count)
    store(out + r1 * outputs, s1, count)
    store(out + r2 * outputs, s2, count)
    store(out + r3 * outputs, s3, count)


@inline_jit
def multiply(
    first: int, last: int, out: Ptr, inputs: Ptr, rows: int, size: int, outputs: int,
    partition_count: int,
    weights: Ptr,
) -> None:  # fmt: skip
    for task in range(first, last):
        first_row, start, stop = get_task_range(task, partition_count, outputs)
        for column in range(start, stop, PANEL_LANES):
            panel = weights + column * size
            for row in range(first_row, min(first_row + TOKENS_PER_PASS, rows), 4):
                arguments = (
                    out + row * outputs + column,
                    outputs - column,
                    inputs + row * size,
                    size,
                )
                if row == rows - 1:
                    _multiply_one_row(*arguments, panel)
                else:
                    prefetch_address = get_prefetch_address(
                        as_words(panel), size // get_elements_per_word(panel), row
                    )
                    _multiply_four_rows(
                        *arguments, panel, outputs, rows - 1 - row, prefetch_address
                    )
