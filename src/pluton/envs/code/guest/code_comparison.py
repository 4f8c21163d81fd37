"""Compares a solution's result with an expected JSON value. It runs in the tests' sandbox."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TOLERANCE = 1e-6  # absolute or relative, as in programming contests
_MAX_RELATIVE_ERROR = 1e-3  # so that the absolute tolerance does not equate all tiny values
_ROUNDING_TOLERANCE = 1e-9  # for a float result where an integer is expected
_ROUNDED_DECIMALS = (5, 6)  # LeetCode rounds expected outputs to 5 decimals, and other sites to 6


def _are_close(actual: float, expected: float) -> bool:
    """Compares with a tolerance. Distinct integers that a float holds exactly are never close."""
    if actual == expected or (actual != actual and expected != expected):
        return True
    magnitude = abs(expected)
    is_exact = magnitude < 2**53 and actual.is_integer() and expected.is_integer()
    if is_exact or magnitude == float("inf"):
        return False
    tolerance = min(_TOLERANCE * max(1, magnitude), _MAX_RELATIVE_ERROR * magnitude or _TOLERANCE)
    return abs(actual - expected) <= tolerance


def are_equivalent(actual: Any, expected: Any) -> bool:
    """JSON has no tuples and only string keys, so those differences are ignored."""
    if isinstance(expected, list):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return False
        items = list(actual)
        return items == expected or (
            len(items) == len(expected) and all(map(are_equivalent, items, expected, strict=True))
        )
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or len(actual) != len(expected):
            return False
        values = {str(key): value for key, value in actual.items()}
        return all(
            str(key) in values and are_equivalent(values[str(key)], value)
            for key, value in expected.items()
        )
    if actual == expected:
        return True
    try:
        if type(expected) is int:
            return isinstance(actual, float) and abs(actual - expected) <= _ROUNDING_TOLERANCE
        if type(expected) is not float or not hasattr(actual, "as_integer_ratio"):
            return False
        is_rounded = expected != 0 and expected in (
            round(float(actual), n) for n in _ROUNDED_DECIMALS
        )
        return is_rounded or _are_close(float(actual), expected)
    except OverflowError:
        return False
