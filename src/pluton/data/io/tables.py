"""Splits CSV and TSV files into rows. Every cell stays a string."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from pluton.core.errors import UserError
from pluton.core.process import override_setting
from pluton.data.io.records import (
    MAX_ROW_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    BrokenRow,
    Record,
    SemicolonRow,
    is_too_large,
    is_valid_unicode,
    iter_bounded_lines,
)

_DELIMITERS = ",;\t|"
_BAD_QUOTE = "a quote is not closed or not doubled"
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_QUOTED = re.compile(r'"[^"]*"')


def read_table_records(head: str, file: TextIO, is_tsv: bool, has_header: bool) -> Iterator[Record]:
    """Lowercases the header. Without a header, the columns are named 0, 1, and so on."""
    hint = _EXCEL_HINT.match(head)
    first_line = _QUOTED.sub("", head).lstrip("\n").partition("\n")[0]
    delimiter = max(_DELIMITERS, key=first_line.count)
    if hint or (is_tsv and "\t" in first_line):
        delimiter = hint[1] if hint else "\t"
    # A header like `prompt, completion` shows that the space belongs to the delimiter.
    skip_initial_space = has_header and f"{delimiter} " in first_line
    rows = _read_cells(file, delimiter, skip_initial_space)
    if hint:
        next(rows)
    fix_hint = f"Put the header first, and quote a cell that holds {delimiter!r} or a line break"
    yield from build_records(rows, has_header, fix_hint, SemicolonRow if delimiter == ";" else dict)


def build_records(
    rows: Iterable[tuple[int, list[str] | BrokenRow]],
    has_header: bool,
    fix_hint: str,
    row_type: type[dict[str, Any]] = dict,
) -> Iterator[Record]:
    """Maps each row's cells to column names. `fix_hint` is the advice for a wrong cell count."""
    names: list[str] = []
    for line, cells in rows:
        if isinstance(cells, BrokenRow):
            if has_header and not names:
                raise UserError(f"line {line} is not a header: {cells.cause}.")
            yield line, cells
        elif not any(cell.strip() for cell in cells):
            continue
        elif not has_header:
            yield line, row_type({str(index): cell for index, cell in enumerate(cells)})
        elif not names:
            names = _parse_column_names(cells)
            if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
                raise UserError(f"line {line}: two columns are named `{duplicates[0]}`.")
        elif any(cell.strip() for cell in cells[len(names) :]) or len(cells) < len(names):
            cause = (
                f"it has {len(cells)} cells, and the header {len(names)} ({', '.join(names):.80})"
            )
            yield line, BrokenRow(f"{cause}. {fix_hint}")
        elif (
            len(cells[-1]) > 99 or _parse_column_names(cells) != names
        ):  # merged files repeat the header
            row = row_type(zip(names, cells, strict=False))
            row.pop("", None)  # columns with no header
            yield line, row


def _parse_column_names(header: list[str]) -> list[str]:
    names = [cell.strip("\ufeff").strip().lower() for cell in header]
    while names and not names[-1]:
        names.pop()
    return names


def _read_cells(
    file: TextIO, delimiter: str, skip_initial_space: bool
) -> Iterator[tuple[int, list[str] | BrokenRow]]:
    row_lines: list[str] = []  # the lines of the row being read
    has_oversized_line = False

    def iter_lines() -> Iterator[str]:
        nonlocal has_oversized_line
        for line in iter_bounded_lines(file):
            has_oversized_line |= isinstance(line, BrokenRow)
            row_lines.append("\n" if isinstance(line, BrokenRow) else line)
            yield row_lines[-1]

    reader = csv.reader(
        iter_lines(), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True
    )
    tab_count = None  # per line of a TSV file
    while True:
        if csv.field_size_limit() < MAX_ROW_BYTES:  # it may have been restored since the last row
            override_setting(csv.field_size_limit, csv.field_size_limit, MAX_ROW_BYTES)
        start, has_oversized_line = reader.line_num + 1, False
        row_lines.clear()
        rows: list[list[str] | BrokenRow]
        try:
            rows = [next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            rows = [BrokenRow(TOO_LARGE if "limit" in str(error) else _BAD_QUOTE)]
        nonblank_lines = [line for line in row_lines if line.strip()]
        if delimiter == "\t" and nonblank_lines:
            tab_count = tab_count or nonblank_lines[0].count("\t")
            # Many programs write TSV with no quoting, where a cell may well start with a quote.
            is_suspect = len(nonblank_lines) > 1 or isinstance(rows[0], BrokenRow)
            if is_suspect and all(line.count("\t") == tab_count for line in nonblank_lines):
                rows = [line.rstrip("\n").split("\t") for line in row_lines]
        if isinstance(rows[0], BrokenRow) and len(nonblank_lines) > 1:
            raise UserError(
                f"line {start}: {rows[0].cause}, and nothing shows where the next row starts."
            )
        text = "".join(row_lines)
        if has_oversized_line or is_too_large(text):
            rows = [BrokenRow(TOO_LARGE)] * len(rows)
        yield from enumerate(
            rows if is_valid_unicode(text) else [BrokenRow(NOT_UTF8)] * len(rows), start
        )
