"""Splits JSON files into rows: JSON Lines, arrays of any size, and multi-line objects."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from pluton.core.errors import UserError
from pluton.data.io.records import (
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    BrokenRow,
    Record,
    is_too_large,
    iter_bounded_lines,
)

_CHUNK_CHARACTERS = 2**20
_MAX_TOKEN_CHARACTERS = 16  # an error this near the buffer's end may be an incomplete token
_ROW_SEPARATOR = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{)')
# An object that is unclosed on its first line, and whose next line does not start a new row.
_MULTILINE_OBJECT = re.compile(r"\{(?:[^\n]*[,:\[{])?[ \t]*\n\s*+(?!(?<=\n)\{)\S")
_FIRST_KEY = re.compile(r'\{\s*("\w{1,99}")')
_DECODER = json.JSONDecoder()


def read_json_records(head: str, file: TextIO, may_wrap: bool) -> Iterator[Record]:
    """Detects the layout from `head`, the start of the file, because suffixes are unreliable."""
    start = head.lstrip()
    is_wrapped = may_wrap and bool(_WRAPPER.match(start)) and "}\n{" not in start
    if start.startswith("[") or is_wrapped or _MULTILINE_OBJECT.match(start):
        yield from _Scanner(file).iter_records(is_wrapped)
        return
    for number, line in enumerate(iter_bounded_lines(file), 1):
        if isinstance(line, BrokenRow) or not line.isspace():
            yield number, line


class _Scanner:
    """Finds value boundaries with a sliding buffer that is little larger than one row."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._position, self._line = file, "", 0, 1
        self._indent: str | None = ""  # whitespace before `_position` in its line, or None
        self._is_in_array = False

    def iter_records(self, is_wrapped: bool) -> Iterator[Record]:
        if is_wrapped:
            self._peek()
            self._advance(self._text.index("[", self._position))
        while character := self._peek():
            if character == ("]" if self._is_in_array else "["):
                self._is_in_array = not self._is_in_array
                self._advance(self._position + 1)
                if is_wrapped and not self._is_in_array:
                    return self._leave_wrapper()
            else:
                yield self._line, self._read_value()
        if self._is_in_array:
            yield (
                self._line,
                BrokenRow("the file ends before its closing `]`, so rows may be missing"),
            )

    def _leave_wrapper(self) -> None:
        line = self._line
        self._fill_buffer(MAX_ROW_BYTES)
        if re.search(r"\[\s*\{", self._text):
            raise UserError(
                f"line {line}: a second list of objects follows. Save each in a file of its own."
            )

    def _fill_buffer(self, count: int = _CHUNK_CHARACTERS) -> bool:
        chunk = self._file.read(count)
        self._text, self._position = self._text[self._position :] + chunk, 0
        return bool(chunk)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position, self._indent = position, None

    def _peek(self) -> str:
        """Returns the first character of the next value, or an empty string at end of file."""
        while True:
            separator = _ROW_SEPARATOR.match(self._text, self._position)
            assert separator
            if (
                separator.end() == len(self._text)
                and len(separator[0]) < MAX_ROW_BYTES
                and self._fill_buffer()
            ):
                continue
            previous_indent, newline, indent = self._indent, *separator[0].rpartition("\n")[1:]
            self._advance(self._position + len(separator[0]))
            self._indent = indent if newline else previous_indent
            if self._position < len(self._text) or not self._fill_buffer():
                return self._text[self._position : self._position + 1]

    def _read_value(self) -> str | BrokenRow:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                return self._skip_broken_row(TOO_DEEP)
            except json.JSONDecodeError as error:
                buffered_count = len(self._text) - self._position
                line = self._line + self._text.count("\n", self._position, error.pos)
                is_at_end = error.pos + _MAX_TOKEN_CHARACTERS > len(self._text)
                if is_at_end or error.msg.startswith("Unterminated"):
                    if buffered_count > MAX_ROW_BYTES:
                        return self._skip_broken_row(TOO_LARGE)
                    if self._fill_buffer(
                        min(
                            4 * buffered_count + _CHUNK_CHARACTERS,
                            MAX_ROW_BYTES + 1 - buffered_count,
                        )
                    ):
                        continue
                return self._skip_broken_row(f"{error.msg.removesuffix(' at')} in line {line}")
            except ValueError as error:  # an integer of thousands of digits
                return self._skip_broken_row(str(error))
            text = self._text[self._position : end]
            self._advance(end)
            return BrokenRow(TOO_LARGE) if is_too_large(text) else text

    def _skip_broken_row(self, cause: str) -> BrokenRow:
        """Resynchronizes after a syntax error, using the indentation to find the next row."""
        resync_error = UserError(
            f"line {self._line}: {cause}, and nothing shows where the next row starts."
        )
        if self._indent is None:
            raise resync_error
        next_row, first_key = f"\n{self._indent}{{", _FIRST_KEY.match(self._text, self._position)
        # Text that starts like this row is another row, which must not be skipped silently.
        sibling = re.compile(
            rf",\s{{0,99}}\{{\s{{0,99}}{re.escape(first_key[1]) if first_key else ''}"
        )
        while True:
            next_row_index = self._text.find(next_row, self._position)
            if sibling.search(
                self._text,
                self._position,
                len(self._text) if next_row_index < 0 else next_row_index,
            ):
                raise resync_error
            if next_row_index >= 0:
                self._advance(next_row_index)
                return BrokenRow(cause)
            self._advance(max(self._position, len(self._text) - len(next_row)))
            if not self._fill_buffer():
                self._text, self._is_in_array = "", False
                return BrokenRow(cause)
