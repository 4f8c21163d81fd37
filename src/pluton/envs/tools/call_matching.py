"""Matches a reply's tool calls against the expected calls, exactly or by BFCL's rules."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from pluton.core.messages import ToolCall
from pluton.envs.grading.extraction import quote_values

_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")


def has_perfect_matching(
    actual: Sequence[ToolCall],
    expected: Sequence[ToolCall],
    is_match: Callable[[ToolCall, ToolCall], bool],
) -> bool:
    """Returns whether a perfect bipartite matching exists, using augmenting paths."""
    if len(actual) != len(expected):
        return False
    candidate_indices = [
        [
            n
            for n, candidate in enumerate(expected)
            if call.name == candidate.name and is_match(call, candidate)
        ]
        for call in actual
    ]
    call_by_candidate: dict[int, int] = {}

    def find_augmenting_path(call: int, visited: set[int]) -> bool:
        for candidate in candidate_indices[call]:
            if candidate not in visited:
                visited.add(candidate)
                if candidate not in call_by_candidate or find_augmenting_path(
                    call_by_candidate[candidate], visited
                ):
                    call_by_candidate[candidate] = call
                    return True
        return False

    return all(find_augmenting_path(call, set()) for call in range(len(actual)))


def describe_mismatch(
    calls: Sequence[ToolCall],
    expected: Sequence[ToolCall],
    find_wrong_key: Callable[[ToolCall, ToolCall], str | None],
) -> str | None:
    """Describes the first difference between `calls` and `expected`. None means that they match."""
    names, expected_names = [call.name for call in calls], [call.name for call in expected]
    if sorted(names) != sorted(expected_names):
        return f"called {quote_values(*names)}; expected {quote_values(*expected_names)}"
    remaining = list(expected)
    for call in calls:
        difference = None
        for index, expected_call in enumerate(remaining):
            if expected_call.name == call.name:
                if (key := find_wrong_key(call, expected_call)) is None:
                    del remaining[index]
                    break
                difference = difference or (expected_call, key)
        else:
            break
    else:
        return None
    # Greedy pairing can fail where a call matches several expected calls.
    is_ambiguous = len(remaining) < len(expected)
    if is_ambiguous and has_perfect_matching(
        calls, expected, lambda *pair: find_wrong_key(*pair) is None
    ):
        return None
    assert difference
    expected_call, key = difference
    return (
        f"the argument {quote_values(key)} of `{call.name}` is {_quote_argument(call, key)}; "
        f"expected {_quote_argument(expected_call, key)}"
    )


def _quote_argument(call: ToolCall, key: str) -> str:
    if key not in call.arguments:
        return "absent"
    try:
        return quote_values(_encode_json(call.arguments[key]))
    except ValueError, RecursionError:
        return "too large to print"


def is_same_json_value(actual: Any, expected: Any) -> bool:
    """Compares JSON values. A key whose expected value is null may be absent: Parquet adds them."""
    if isinstance(expected, dict):
        return (
            isinstance(actual, dict)
            and actual.keys() <= expected.keys()
            and all(is_same_json_value(actual.get(key), value) for key, value in expected.items())
        )
    if isinstance(expected, list):
        has_same_length = isinstance(actual, list) and len(actual) == len(expected)
        return has_same_length and all(map(is_same_json_value, actual, expected, strict=True))
    return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)


def remove_default_arguments(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Removes optional arguments that equal their default, which is the same as omitting them."""
    defaults = {
        key: property_schema["default"]
        for key, property_schema in schema.get("properties", {}).items()
        if isinstance(property_schema, dict)
        and "default" in property_schema
        and key not in schema.get("required", ())
    }
    return {
        k: v
        for k, v in arguments.items()
        if k not in defaults or not is_same_json_value(v, defaults[k])
    }


def find_disallowed_key(
    arguments: dict[str, Any], allowed: dict[str, Any], schema: dict[str, Any]
) -> str | None:
    """Returns the first invalid key. BFCL lists each key's allowed values, with "" if optional."""
    for key, values in allowed.items():
        if values is None:
            continue
        values = values if isinstance(values, list) else [values]
        if key in arguments:
            property_schema = schema.get("properties", {}).get(key) or {}
            if not any(
                _is_allowed_value(arguments[key], value, property_schema) for value in values
            ):
                return key
        elif values and "" not in values:
            return key
    return next((key for key in arguments if allowed.get(key) is None), None)


def _is_allowed_value(actual: Any, expected: Any, schema: dict[str, Any]) -> bool:
    if isinstance(expected, dict):
        return isinstance(actual, dict) and find_disallowed_key(actual, expected, schema) is None
    if isinstance(expected, list):
        has_same_length = isinstance(actual, list) and len(actual) == len(expected)
        items = schema.get("items") or {}
        return has_same_length and all(
            _is_allowed_value(*pair, items) for pair in zip(actual, expected, strict=True)
        )
    kind = schema.get("type")
    if expected == "":
        return bool(actual == [] if kind == "array" else actual == "" and kind in ("string", None))
    if isinstance(expected, str):
        return isinstance(actual, str) and (
            actual == expected or _normalize_text(actual) == _normalize_text(expected)
        )
    if kind == "string" and actual == str(expected):
        return True  # some answers have None or True for a string, which XML cannot distinguish
    if kind == "integer" and isinstance(actual, float) and not isinstance(expected, float):
        return False
    return is_same_json_value(actual, expected)


def _normalize_text(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).lower().replace("'", '"')
