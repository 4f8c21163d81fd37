"""Reads the documents of a pre-training source."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from pluton.core.data_paths import get_data_suffix
from pluton.core.errors import UserError, error_context
from pluton.core.messages import ToolCall
from pluton.core.settings import UnitFraction
from pluton.data.formats.conversations import CHAT_KEYS, parse_chat_row, validate_field_names
from pluton.data.io.discovery import find_files
from pluton.data.io.records import NOT_UTF8, is_valid_unicode, open_text
from pluton.data.io.rows import Row, UnknownRowFormatError, format_row_keys, read_rows
from pluton.data.settings import DataSource

_TEXT_KEYS = ("text", "content")
_PLAIN_TEXT_SUFFIXES = (".txt", ".md", ".rst")
_MAX_DOCUMENT_CHARACTERS = 2**24  # a longer file is split at line ends into several documents


class DocumentSource(DataSource):
    fields: Annotated[
        dict[str, str],
        AfterValidator(lambda fields: validate_field_names(fields, ("text", "path", *CHAT_KEYS))),
    ] = {}
    group_by: str | None = None  # joins consecutive rows with the same value of this key
    held_out: Annotated[UnitFraction, Field(le=0.5)] = 0.02


def read_documents(source: DocumentSource) -> Iterator[str]:
    for path in find_files(source.data):
        yield from read_file_documents(path, source)


def read_file_documents(path: Path, source: DocumentSource) -> Iterator[str]:
    """Skips blank documents."""
    documents = (
        _read_text_file(path)
        if get_data_suffix(path) in _PLAIN_TEXT_SUFFIXES
        else _read_row_documents(path, source)
    )
    return (document for document in documents if document and not document.isspace())


def _read_text_file(path: Path) -> Iterator[str]:
    with error_context(str(path)), open_text(path)[1] as file:
        while text := file.read(_MAX_DOCUMENT_CHARACTERS) + file.readline(_MAX_DOCUMENT_CHARACTERS):
            if not is_valid_unicode(text):
                raise UserError(f"{NOT_UTF8}.")
            yield text


def _read_row_documents(path: Path, source: DocumentSource) -> Iterator[str]:
    rows = read_rows([path], source.fields)
    if not (key := source.group_by):
        yield from (_extract_text(row, source) for row in rows)
        return

    def get_group_key(row: Row) -> Any:
        if row.values.get(key) is None:
            raise UserError(
                f"{row.location} has no `{key}` to group by, only {format_row_keys(row.values)}."
            )
        return row.values[key]

    for _, group_rows in groupby(rows, get_group_key):
        texts = [(row.values.get("path"), _extract_text(row, source)) for row in group_rows]
        yield "\n\n".join(f"# {name}\n{text}" if name else text for name, text in texts)


def _extract_text(row: Row, source: DocumentSource) -> str:
    """Renders a chat as plain text, because a base model has no chat template yet."""
    is_mapped_as_chat = source.fields.keys() - {"path"} and "text" not in source.fields
    for key in () if is_mapped_as_chat else _TEXT_KEYS:
        if isinstance(text := row.values.get(key), str):
            return text
    with error_context(row.location):
        try:
            messages = parse_chat_row(row.values, source.fields).messages
        except UnknownRowFormatError:
            raise UserError(
                "the row has no `text` and is not a chat. Its keys: "
                f"{format_row_keys(row.values)}. "
                "If it goes by another name, map it with `fields`."
            ) from None
    parts = [
        part
        for message in messages
        for part in (
            message.reasoning,
            message.content,
            *map(_format_tool_call, message.tool_calls),
        )
    ]
    return "\n\n".join(filter(None, parts))


def _format_tool_call(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
