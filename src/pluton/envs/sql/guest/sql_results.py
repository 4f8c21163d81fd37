"""Compares a reply's rows with the gold query's. It runs inside the sandbox."""

from __future__ import annotations

from collections import Counter
from itertools import chain, islice, product

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Rows = list[tuple[Any, ...]]
    # A number of consecutive rows, in any order, and the multiset that they must come from.
    Span = tuple[int, Counter[tuple[Any, ...]]]

_MAX_COLUMN_ORDERS = 2000
_MAX_ROW_CHARACTERS = 120


def round_floats(row: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rounds floats to 10 digits, since a sum depends on the order in which a query adds them."""
    return tuple(float(f"{v:.10g}") if type(v) is float and not v.is_integer() else v for v in row)


def find_tied_spans(ascending: Rows, descending: Rows, start: int, count: int) -> list[Span]:
    """Returns the spans of tied rows within the `count` rows from `start`.

    `ascending` and `descending` are the full result, with ties broken in opposite directions.
    A span ends wherever both have produced the same multiset of rows.
    """
    spans: list[Span] = []
    unmatched: dict[tuple[Any, ...], int] = {}
    span_start = 0
    for end, rows in enumerate(zip(ascending, descending, strict=True), 1):
        for row, change in zip(rows, (1, -1), strict=True):
            if balance := unmatched.pop(row, 0) + change:
                unmatched[row] = balance
        if not unmatched:
            if (overlap_count := min(end, start + count) - max(span_start, start)) > 0:
                spans.append((overlap_count, Counter(ascending[span_start:end])))
            span_start = end
    return spans


def matches_spans(rows: Rows, spans: list[Span]) -> bool:
    """Returns whether `rows` match `spans` in any column order, which questions seldom specify."""
    if len(rows) != sum(count for count, _ in spans):
        return False
    if not rows:
        return True
    columns = list(map(set, zip(*rows, strict=True)))
    allowed = map(set, zip(*(row for _, pool in spans for row in pool), strict=True))
    choices = [
        [i for i, column_values in enumerate(columns) if column_values <= values]
        for values in allowed
    ]
    orders = chain([tuple(range(len(columns)))], islice(product(*choices), _MAX_COLUMN_ORDERS))
    for order in orders:
        ordered = (tuple(row[i] for i in order) for row in rows)
        if len(set(order)) == len(columns) and all(
            Counter(islice(ordered, count)) <= pool for count, pool in spans
        ):
            return True
    return False


def describe_difference(rows: Rows, expected: Rows) -> str:
    """`rows` may be truncated after one row more than `expected` has."""
    parts = []
    if len(rows) != len(expected):
        row_count = "more" if len(rows) > len(expected) else len(rows)
        parts.append(f"expected {len(expected)} row(s), got {row_count}")
    elif matches_spans(rows, [(len(expected), Counter(expected))]):
        index = next(i for i, row in enumerate(rows) if row != expected[i])
        return f"wrong row order: expected {_format_row(expected[index])} as row {index + 1}"
    for label, minuend, subtrahend in (("missing", expected, rows), ("unexpected", rows, expected)):
        is_known = label == "unexpected" or len(rows) <= len(expected)
        if is_known and (difference := Counter(minuend) - Counter(subtrahend)):
            parts.append(f"{label} row {_format_row(next(iter(difference)))}")
    return "; ".join(parts)


def _format_row(row: tuple[Any, ...]) -> str:
    values = (v[:_MAX_ROW_CHARACTERS] if isinstance(v, str | bytes) else v for v in row)
    text = ", ".join(map(repr, values))
    return f"`({text[:_MAX_ROW_CHARACTERS]}{'...' * (len(text) > _MAX_ROW_CHARACTERS)})`"
