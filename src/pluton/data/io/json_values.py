"""Parses JSON, and rejects input that would lose a value or could not be serialized again."""

import json
from collections import Counter
from typing import Any

import msgspec

from pluton.data.io.records import MAX_NESTING, NOT_UTF8, TOO_DEEP, is_valid_unicode

_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[{'))


def parse_json(text: str) -> Any:
    """Raises ValueError with the cause."""
    try:
        value = _decode(text)
        structural_bytes = _encode(value).translate(None, _NON_STRUCTURAL_BYTES)
        # msgspec overwrites a duplicate key silently, which shows as a lower quote count.
        if (quote_count := structural_bytes.count(b'"')) != text.count('"'):
            raise ValueError
        if len(structural_bytes) - quote_count <= MAX_NESTING:
            return value
    except ValueError, RecursionError:
        value = _parse_with_stdlib(text)
    _validate_value(value)
    return value


def _parse_with_stdlib(text: str) -> Any:
    """Unlike msgspec, `json` gives detailed errors and accepts the NaN that Python writes."""
    if not is_valid_unicode(text):
        raise ValueError(NOT_UTF8)
    try:
        # Lines of concatenated files may start with a BOM, and array lines end in commas.
        return json.loads(
            text.lstrip("\ufeff").rstrip(", \t\r\n"), object_pairs_hook=_reject_duplicate_keys
        )
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 20]
        location = f"column {error.pos + 1} ({repr(excerpt) if excerpt else 'the end'})"
        raise ValueError(f"{error.msg.removesuffix(' at')} at {location}") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{repeated.encode(errors='replace').decode()}` appears twice")
    return values


def _validate_value(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not all(is_valid_unicode(item) for item in level if isinstance(item, str)):
            raise ValueError("it holds half of a surrogate pair")
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [item for container in containers for item in container]
        level += [item for h in containers if isinstance(h, dict) for item in h.values()]
    raise ValueError(TOO_DEEP)
