"""Serializes curated chats, and computes the digest for exact deduplication."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import msgspec

from pluton.core.messages import Conversation, Message
from pluton.curation.source_names import strip_directory
from pluton.data.io.json_values import parse_json

_CURATION_KEYS = {"source", "row", "extra", "score", "reason"}
_encode = msgspec.json.Encoder().encode
_encode_canonical = msgspec.json.Encoder(order="sorted").encode


def serialize_curated_message(message: Message) -> dict[str, Any]:
    serialized = message.as_openai()
    if message.cut_off:
        serialized["finish_reason"] = "length"
    if not message.trained:
        serialized["weight"] = 0
    return serialized


def serialize_curated_chat(
    chat: Conversation, source: str, row_number: int, extra: dict[str, Any]
) -> tuple[bytes, list[str]]:
    """Returns one line of JSON, and the optional keys that it uses.

    Free-form objects are stored as JSON strings, because Parquet would pad a struct with the keys
    of other rows.
    """
    messages = [serialize_curated_message(message) for message in chat.messages]
    row = {"messages": messages, "source": source, "row": row_number}
    used_keys: list[str] = []
    for message in messages:
        if len(message) > 2:
            used_keys += message
            for call in message.get("tool_calls", ()):
                function = call["function"]  # msgspec would write an infinity as null
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if chat.tools or chat.documents or extra:
        for key, value in (("tools", chat.tools), ("documents", chat.documents), ("extra", extra)):
            if value:
                row[key] = _encode(value).decode()
                used_keys.append(key)
    return _encode(row), used_keys and list(set(used_keys))


def parse_provenance(extra: dict[str, Any]) -> tuple[str, int, dict[str, Any]] | None:
    """Returns the source, row number and extra fields of an already curated chat."""
    source, number, extra_json = extra.get("source"), extra.get("row"), extra.get("extra") or "{}"
    if isinstance(source, str) and type(number) is int and extra.keys() <= _CURATION_KEYS:
        with suppress(ValueError, TypeError):
            source = strip_directory(source)
            return (source, number, dict(parse_json(extra_json))) if 0 < number < 2**63 else None
    return None


def append_json_fields(serialized_row: bytes, **values: Any) -> bytes:
    return serialized_row[:-1] + b"," + _encode(values)[1:]


def compute_chat_digest(chat: Conversation) -> bytes:
    """Ignores key order and tool call ids, which the model does not see."""
    turns = [
        (
            message.role,
            message.content,
            message.reasoning,
            message.tool_calls and [(call.name, call.arguments) for call in message.tool_calls],
            message.name if message.role != "tool" else None,
            message.trained,
        )
        for message in chat.messages
    ]
    return hashlib.sha256(_encode_canonical((chat.tools, chat.documents, turns))).digest()
