"""Converts the gold answers of semicolon-separated tables, whose locales use a decimal comma."""

import re
from typing import Any

from pluton.data.io.records import FileRow

_GOLD_KEYS = (
    *("answer", "solution", "expected_answer", "final_answer", "ground_truth"),
    *("gold", "target", "reference"),
)
_OPTION_KEYS = ("options", "choices", "b")  # a multiple-choice answer must match its option's text
_GROUP_SEPARATORS = ". \u00a0\u202f"
# One number, with at most a variable name or a currency before it and a unit after it.
_COMMA_NUMBER = re.compile(
    r"(?P<prefix>\s*(?:[^\W\d]{1,3} ?= ?|[€£] ?)?[-+\u2212]?)"
    rf"(?P<number>(?:[1-9]\d{{0,2}}(?:[{_GROUP_SEPARATORS}]\d{{3}})+|\d+),\d+"
    r"|[1-9]\d{0,2}(?:\.\d{3}){2,})"
    r"(?P<suffix>(?:[eE][-+]?\d+)?\s?[^\s\d,.;()\[\]{}]{0,12}\s*)"
)
_POINT_NUMBER = re.compile(r"\s*[-+\u2212]?(?:[\d,]*\.\d+|\d{1,3}(?:,\d{3}){2,})[^\d,.]{0,12}")
_AMBIGUOUS_NUMBER = re.compile(r"(?<![\d,.])\d{1,3},\d{3}(?![\d.,]\d|\d)")
_MARKED_ANSWER = re.compile(r"(?:####|\\boxed)(.{0,80})")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_MIN_PROSE_WORD_COUNT = 3
_TO_DECIMAL_POINT = str.maketrans(",", ".", _GROUP_SEPARATORS)
_FIX_HINT = "Write each answer with a decimal point and no thousands separator."


def has_separator_in_answer(row: dict[str, Any]) -> bool:
    """Returns whether an answer has `,` or `.`, which lets most rows skip the conversion."""
    for key, cell in row.items():
        if key in _GOLD_KEYS and isinstance(cell, str) and ("," in cell or "." in cell):
            return True
    return False


class DecimalCommaConverter:
    """Converts the rows of one file in order, and detects a file that mixes two notations."""

    def __init__(self) -> None:
        self._first_comma_number = self._first_point_number = ""

    def convert_row(self, row: FileRow) -> None:
        if any(key in row for key in _OPTION_KEYS):
            return
        for key in _GOLD_KEYS:
            if not isinstance(cell := row.get(key), str):
                continue
            if match := _COMMA_NUMBER.fullmatch(cell):
                number = match["number"].translate(_TO_DECIMAL_POINT)
                row.original_cells[key], row[key] = cell, match["prefix"] + number + match["suffix"]
                self._first_comma_number = self._first_comma_number or cell
            elif _POINT_NUMBER.fullmatch(cell):
                self._first_point_number = self._first_point_number or cell
            else:
                if number_match := _find_ambiguous_number(cell):
                    row.answer_error = (
                        f"`{key}` contains {number_match[0]}, whose comma may be a decimal comma "
                        f"or a thousands separator in a semicolon-separated file. {_FIX_HINT}"
                    )
                continue
            if self._first_comma_number and self._first_point_number:
                row.answer_error = (
                    f"the file's answers mix a decimal comma ({self._first_comma_number:.40}) with "
                    f"a point ({self._first_point_number:.40}), so `{key}` is "
                    f"ambiguous. {_FIX_HINT}"
                )


def _find_ambiguous_number(cell: str) -> re.Match[str] | None:
    """In prose, only a marked final answer counts."""
    if not _AMBIGUOUS_NUMBER.search(cell):
        return None
    is_prose = len(_WORD.findall(cell)) >= _MIN_PROSE_WORD_COUNT
    return _AMBIGUOUS_NUMBER.search(" ".join(_MARKED_ANSWER.findall(cell)) if is_prose else cell)
