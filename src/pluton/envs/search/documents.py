"""Reads the documents of a `search` environment: a corpus, or the passages of its tasks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pluton.core.data_paths import get_data_suffix
from pluton.core.errors import UserError, error_context
from pluton.data.formats.tool_formats import decode_json_field
from pluton.data.io.discovery import find_files
from pluton.data.io.rows import Row, format_row_keys, read_rows
from pluton.data.pretrain.documents import DocumentSource, read_documents
from pluton.envs.grading.extraction import get_first_field
from pluton.envs.grading.short_answers import parse_passages

Document = tuple[str, str]  # a title, which may be empty, and a text

_TEXT_KEYS = ("text", "content", "contents", "body", "passage")
_JSON_CONTAINER_START = re.compile(r"""\s*+(?:\[\s*+){0,2}\{\s*+["']|\s*+(?:\[\s*+){1,2}["']""")


def read_corpus_documents(files: Sequence[Path], fields: Mapping[str, str]) -> Iterator[Document]:
    for path in find_files(files):
        if get_data_suffix(path) in (".txt", ".md", ".rst"):
            text = "".join(read_documents(DocumentSource(data=[path])))
            # The title is not the file name, since stage fingerprints depend only on contents.
            heading = re.match(r"\s*+#+ (.+)", text)
            yield heading[1].strip() if heading else "", text
            continue
        for row in read_rows([path], fields):
            with error_context(row.location):
                document = _parse_document(row.values)
            yield document


def _parse_document(row: dict[str, Any]) -> Document:
    values = {key.strip().lower(): value for key, value in row.items()} | row
    title, text = get_first_field(values, "title"), get_first_field(values, *_TEXT_KEYS)
    if not values.keys() & set(_TEXT_KEYS):
        raise UserError(
            f"the document has no `text`. Its keys: {format_row_keys(row)}. If the column "
            "has another "
            "name, map it with `corpus_fields`."
        )
    if isinstance(text, list) and all(isinstance(part, str) for part in text):
        text = "\n".join(text)
    if isinstance(text, list | dict | bytes) or isinstance(title, list | dict | bytes):
        raise UserError("a document's `title` and `text` must be strings.")
    return "" if title is None else str(title), "" if text is None else str(text)


def read_context_documents(tasks: Iterable[Row]) -> Iterator[Document]:
    for row in tasks:
        with error_context(row.location):
            context = get_first_field(row.values, "context")
            if isinstance(context, str) and _JSON_CONTAINER_START.match(
                context
            ):  # JSON in a table cell
                context = decode_json_field(context, "context")
            if not (passages := parse_passages(context)):
                raise UserError(
                    "there is nothing to search. Set `corpus` or `web`, or give every task the "
                    "passages of its `context`."
                )
        yield from passages
