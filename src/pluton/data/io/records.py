"""Defines unparsed rows (records), and the limits on their size and depth."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from pluton.core.data_paths import COMPRESSED_SUFFIXES
from pluton.core.errors import UserError

MAX_ROW_BYTES = 2**26
MAX_NESTING = 200
TOO_LARGE = f"it is over {MAX_ROW_BYTES >> 20} MB"
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
NOT_UTF8 = "it is not UTF-8 text. Save the file as UTF-8"

OUT_OF_MEMORY = (
    f"out of memory while reading a row. A row may have {MAX_ROW_BYTES >> 20} MB, and needs up "
    "to 40 times its size in memory. Remove or split the row, or raise the memory limit."
)

_READ_BYTES = 2**16


class BrokenRow(NamedTuple):
    cause: str


class SemicolonRow(dict[str, Any]):
    """A row of a semicolon-separated table."""


class FileRow(dict[str, Any]):
    """A row's values, with the context from its file that is needed to interpret them."""

    def __init__(self, values: dict[str, Any], path: Path, location: str) -> None:
        super().__init__(values)
        self.path, self.location = path, location
        # Chats use the cells as written. Only tasks use converted answers, or fail on them.
        self.original_cells: dict[str, str] = {}
        self.answer_error = ""


# The line on which the row starts, or None in Parquet; and its JSON text, or its values.
Record = tuple[int | None, str | dict[str, Any] | BrokenRow]


def open_text(path: Path) -> tuple[str, TextIO]:
    """Returns the head and the file. Invalid bytes become surrogates and break only their row."""
    raw = io.BufferedReader(_open_decompressed(path), _READ_BYTES)
    head = _wrap_utf8(io.BytesIO(raw.peek(_READ_BYTES))).read()
    if "\0" in head[:8]:  # UTF-16, a workbook or an archive: no row of it could be read
        raw.close()
        raise UserError(f"{NOT_UTF8}, in JSON Lines, JSON, CSV or TSV.")
    return head, _wrap_utf8(raw)


def _open_decompressed(path: Path) -> Any:
    match COMPRESSED_SUFFIXES.get(path.suffix.lower()):
        case "gzip":
            return gzip.open(path)
        case "zstd":
            import pyarrow

            return pyarrow.input_stream(path, "zstd")
    return io.FileIO(path)


def _wrap_utf8(raw: BinaryIO) -> TextIO:
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def is_too_large(text: str) -> bool:
    return len(text) > MAX_ROW_BYTES // 4 and len(text.encode(errors="replace")) > MAX_ROW_BYTES


def is_valid_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def iter_bounded_lines(file: TextIO) -> Iterator[str | BrokenRow]:
    """Yields lines, reading at most `MAX_ROW_BYTES` + 1 characters at a time."""
    while line := file.readline(MAX_ROW_BYTES + 1):
        if not is_too_large(line):
            yield line
            continue
        yield BrokenRow(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = file.readline(_READ_BYTES)
