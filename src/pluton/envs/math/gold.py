"""Rejects a task's `answer` if it is a missing value, a spreadsheet artifact or prose."""

import datetime
import math
import re
from typing import Any

from pluton.core.errors import UserError
from pluton.envs.math.answers import extract_gold_answer
from pluton.envs.math.notation import normalize_answer, normalize_unicode

_MONTH = (
    r"(?:jan|ene|gen|led|f[eé][bv]|úno|m[aä]r|mrz|mrt|bře|a[pbv]r|dub|ma[yig]|mei|kvě|ju[nli]|giu"
    r"|lug|čv[nc]|aug|ago|aoû|srp|se[pt]|zář|o[ck]t|out|ott|říj|nov|lis|d[eé][cz]|dic|pro)"
    r"[^\W\d]{0,2}\.?"
)
_DATE_CAUSE = (
    "is a date, which a spreadsheet makes from a fraction such as 1/2. Format the column as text "
    "and enter the answer again, or write `\\text{...}` around an intended date"
)
_CAUSES_BY_PATTERN = {
    r"#[^\W\d][\w/]*[!?]?|#[¡¿].*|#{2,}|err:\d+|-?1\.#\w+|=.*[a-z]+(?:\$?\d|\().*": (
        "is a spreadsheet error or formula. Correct the cell, or remove the row"
    ),
    r"-?nan|nat|none|null|nil|n/a|n\.a\.?|(?-i:NA)|<na>|\\N(?-i:(?<=N))|tbd|todo|[-?.]+|\[\]": (
        "marks a missing value. Fill it in or remove the row, or write `\\text{...}` around an "
        "intended word"
    ),
    rf"\d\d?(?:[-/]|\. ?){_MONTH}(?:[-/ ]\d{{2,4}})?|{_MONTH}[-/]\d{{1,4}}|\d\d?月\d\d?日"
    r"|\d\d?월 ?\d\d?일|(?:\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2})"
    r"(?:[ T]\d\d?:\d\d.*)?": _DATE_CAUSE,
    r"[$€£]? ?\( ?(?:\d+(?:\.\d+)?%?|[$€£] ?[\d.,]+|[\d.,]+ ?[$€£])\)"
    r"|[$€£] ?\([\d.,]+\)|[\d.,]+-": (
        "may be a negative number in accounting format. Write it with a leading minus sign if it "
        "is negative, and as a bare number otherwise"
    ),
}
_INVALID_ANSWERS = [
    (re.compile(pattern, re.IGNORECASE), cause) for pattern, cause in _CAUSES_BY_PATTERN.items()
]
_PROSE = re.compile(r"(?:\b[A-Za-z]{2,}\b[ ,.\n]+){5}")


def validate_gold_answer(answer: Any) -> None:
    if isinstance(answer, datetime.date):
        raise UserError(f"the `answer` {answer} {_DATE_CAUSE}.")
    if isinstance(answer, float) and not math.isfinite(answer):
        raise UserError(
            f"the `answer` {answer} is not a finite number. Correct it, or remove the row."
        )
    if type(answer) not in (str, int, float) or not str(answer).strip():
        raise UserError(
            f"a math task needs an `answer` that is text or a number, and has {answer!r}. "
            "If the column has another name, map it with `fields`."
        )
    if (gold := extract_gold_answer(answer)).isdecimal():
        return
    text = normalize_unicode(gold or answer.strip())
    for pattern, cause in _INVALID_ANSWERS:
        if pattern.fullmatch(text):
            raise UserError(f"the `answer` {text!r} {cause}.")
    if _PROSE.search(gold):
        raise UserError(
            "the `answer` is prose, which no reply could equal. Give the bare answer, or end "
            "it with `#### n` or a box."
        )
    try:
        is_empty = not normalize_answer(gold)
    except ValueError as error:
        raise UserError(f"the `answer` cannot be parsed: {error}") from error
    if is_empty:
        raise UserError(f"the `answer` {text!r} has no value. Fill it in, or remove the row.")
