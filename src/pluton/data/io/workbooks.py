"""Reads the rows of spreadsheet workbooks. Every cell becomes text, as in a CSV file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from pluton.core.errors import UserError
from pluton.data.io.records import Record
from pluton.data.io.tables import build_records

_ERROR_CELL = "\0"  # no cell's text has this character


def read_workbook_records(path: Path, has_header: bool) -> Iterator[Record]:
    """A record's line is its row number in the sheet."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
                and metadata.typ == SheetTypeEnum.WorkSheet
            ]
    except CalamineError as error:
        raise UserError(f"it cannot be read as a workbook: {error}.") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) > 1:
        raise UserError(
            f"it has several sheets with data ({', '.join(sheet.name for sheet in sheets):.200}). "
            "Save each in a file of its own, or hide the others."
        )
    for sheet in sheets:
        cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        rows = enumerate(([*map(_format_cell, row)] for row in cells), 1)
        for line, row in build_records(rows, has_header, "Give each column a header"):
            yield line, _resolve_error_cells(row) if isinstance(row, dict) else row


def _resolve_error_cells(row: dict[str, Any]) -> dict[str, Any]:
    """An error value such as #N/A becomes null, so a reader that needs the cell reports it."""
    return {key: None if value == _ERROR_CELL else value for key, value in row.items()}


def _format_cell(value: Any) -> str:
    if isinstance(value, CellError):
        return _ERROR_CELL
    if isinstance(value, float):
        # Spreadsheets show 15 significant digits, so 0.1 + 0.2 is 0.3.
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).replace("\r\n", "\n")
