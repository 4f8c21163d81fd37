"""Parses answers, and compares those that need no algebra or that algebra would misread."""

import math
import re
import string
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from pluton.envs.math.notation import normalize_answer, unwrap_text
from pluton.envs.math.units import Unit, parse_unit, split_unit
from pluton.envs.math.words import SCALE_FACTORS, SCALE_QUESTION, SCALE_WORD

MAX_ANSWER_CHARACTERS = 1000

_MIN_ROUNDED_DIGITS = 6  # a decimal with this many significant digits may be a rounded fraction
_POINT_DECIMAL = re.compile(r"(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+")
_COMMA_DECIMAL = re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,]?\d)")
_TERM = re.compile(
    r"(?:(?P<integer>\d+ ?)?\\frac\{(?P<numerator>\d+)\}\{(?P<denominator>\d+)\}"
    r"|(?P<decimal>[\d.,]*\d)(?: ?/ ?(?P<divisor>\d+)"
    r"|(?:[eE]| ?\\(?:times|cdot) ?10\^\{)(?P<exponent>[-+]?\d{1,3})(?!\d)\}?)?)"
    rf"(?P<scales>(?: ?{SCALE_WORD})*)\.? ?"
)
# `2e-1` may also be a formula with Euler's number.
EULER_FORMULA = r"(?:[2-9]|[1-9]\d)e[-+][1-9](?!\d)"
_VARIABLE = r"(?:[^\W\d]\w*|\\[a-z]+|\\text\{[^{}]*\})(?:_\{\w+\})?"
_ASSIGNMENT = re.compile(rf"^{_VARIABLE} ?= ?")
_PREFIX = re.compile(
    r"^(?:\\text\{ ?)?(?:(?:the )?(?:final )?answer(?: is:?|:)|about|approximately|rs\.?|usd|eur"
    r"|约|約|약|~)(?![a-z]) ?\}? ?",
    re.IGNORECASE,
)
_INNER_UNIT = re.compile(r"(?<=[\d}]) ?\\text\{[^{}]*\}(?= ?(?:[,;)]|\\text\{ ?(?:and|or)\b))")
_GROUPED_FACTOR = re.compile(r"(?:^|(?<!\\)\{)-?[1-9]\d{0,2}(?:,\d{3})+(?= ?[\\a-z}])")
# Compared literally, since SymPy equates `east` and `seat`, or 3:45 and 1:15, and drops a base.
_LITERAL = re.compile(
    r"(?i:yes|no|true|false|\(\w\)|\d{1,2}:\d\d ?(?:[ap]\.?m\.?)?)|\d{1,4}([-/.])\d\d?\1\d{2,4}"
    r"|(?:\d|[\dA-F]{2})[\dA-F]*_\{?\d+\}?|[\u0600-\u06ff\u3040-\ud7af ]+"
)
_WORDS = re.compile(r"(?=.*[aeiou])[^\W\d_][^\W\d_A-Z]{2,}|[^\W\d_]{2,}(?: [^\W\d_]{2,})+")


@dataclass(frozen=True, slots=True)
class Answer:
    text: str  # normalized
    value: str  # `text` without its unit
    unit: Unit | None
    numbers: tuple[Fraction, ...]  # the interpretations of `value` as a number, if it is one

    @property
    def is_percentage(self) -> bool:
        return self.unit is not None and "percent" in self.unit.names

    @property
    def may_be_formula(self) -> bool:
        """Whether a number can also be a formula: `2 m`, `2e-1`, or the list `2,5`."""
        is_list = re.fullmatch(r"-?[1-9]\d*,(?:\d\d?|\d{4,})", self.value)
        is_product = self.unit and self.unit.may_be_variable
        return bool(is_list or is_product or re.fullmatch(f"-?{EULER_FORMULA}", self.value))

    def get_formulas(self) -> list[str]:
        """Returns the interpretations of this answer as LaTeX."""
        if not self.numbers:
            formula = _INNER_UNIT.sub(lambda m: "" if parse_unit(m[0]) else m[0], self.value)
            formula = _GROUPED_FACTOR.sub(lambda m: m[0].replace(",", ""), formula)
            return [formula, *[self.text] * bool(self.unit and self.unit.may_be_variable)]
        if re.fullmatch(r"-?\d*\.\d+", self.value):
            return [self.value, *[self.text] * self.may_be_formula]  # the digits show the rounding
        formulas = [rf"\frac{{{n.numerator}}}{{{n.denominator}}}" for n in self.numbers]
        has_alternative = self.may_be_formula or "," in self.value
        return formulas + [self.text.replace(",", ", ")] * has_alternative


@lru_cache(maxsize=4096)
def parse_answer(text: str, context: str = "", has_decimal_comma: bool = False) -> Answer:
    """`context` has the nouns that count as units. With `has_decimal_comma`, 1.500 is 1500."""
    text = normalize_answer(text)
    if numbers := _parse_numbers(text, has_decimal_comma):
        return Answer(text, text, None, numbers)
    if text_match := re.fullmatch(r"\\text\{(-?\d[^{}]*)\}", text):
        text = text_match[1].strip()
    text = _PREFIX.sub("", text) or text
    exact, _, approximate = text.partition("\\approx")
    if approximate:
        text = (approximate if re.fullmatch(f"(?:{_VARIABLE})? ?", exact) else exact).strip()
    value, unit = split_unit(text, context)
    numbers = _parse_numbers(unwrap_text(value), has_decimal_comma)
    return Answer(text, value, unit, numbers)


def add_unscaled_candidate(answer: Answer, question: str) -> Answer:
    """Reads `7 dozen` as 7 too if the question asks for a number of dozens."""
    factors = _find_scale_factors(answer.value) & _find_scale_factors(
        " ".join(SCALE_QUESTION.findall(question))
    )
    unscaled = tuple(number / factor for number in answer.numbers for factor in factors)
    return replace(answer, numbers=answer.numbers + unscaled)


def _find_scale_factors(text: str) -> set[int]:
    return {SCALE_FACTORS.get(word.lower(), 1) for word in re.findall(SCALE_WORD, text)}


def remove_assignment(text: str) -> str:
    """Turns `x = 7` into `7`."""
    return _ASSIGNMENT.sub("", normalize_answer(text)) if text.count("=") == 1 else text


def _parse_numbers(text: str, has_decimal_comma: bool) -> tuple[Fraction, ...]:
    if len(text) > MAX_ANSWER_CHARACTERS:
        return ()
    if text.isdecimal():
        return (Fraction(int(text)),)
    number = _parse_number(text, prefers_comma=False)
    if number is None:
        return ()
    if not has_decimal_comma or not (match := AMBIGUOUS_NUMBER.search(text)):
        return (number,)
    localized = _parse_number(text, prefers_comma=True) or number
    # Models mix both conventions in these languages, but do not pad a decimal with zeros.
    return (max(number, localized, key=abs),) if match[0].endswith("0") else (number, localized)


def _parse_number(text: str, prefers_comma: bool) -> Fraction | None:
    """Parses a signed term, or a sum of terms in descending scales such as 3万5000."""
    sign = -1 if text.startswith("-") else 1
    position = len(text) - len(text.removeprefix("-" if sign < 0 else "+").lstrip())
    terms: list[tuple[Fraction, int]] = []
    while match := _TERM.match(text, position):
        value = _parse_term(match, prefers_comma)
        words = re.findall(SCALE_WORD, match["scales"]) if match["scales"] else []
        scale = math.prod(SCALE_FACTORS.get(word.lower(), 0) for word in words)
        if value is None or not scale or (terms and not 0 < value < terms[-1][1] > 1):
            return None
        if terms and scale > terms[-1][1]:  # in 2千5百万, 万 scales the smaller terms before it
            outer = SCALE_FACTORS[words[-1].lower()]
            terms = [(v, s * outer if s < outer else s) for v, s in terms]
        terms.append((value, scale))
        if (position := match.end()) == len(text):
            return sign * sum((value * scale for value, scale in terms), Fraction())
    return None


def _parse_term(match: re.Match[str], prefers_comma: bool) -> Fraction | None:
    if not (divisor := int(match["denominator"] or match["divisor"] or 1)):
        return None
    if match["numerator"]:
        fraction = Fraction(int(match["numerator"]), divisor)
        # An improper fraction after an integer is a product.
        return None if match["integer"] and fraction >= 1 else int(match["integer"] or 0) + fraction
    digits = match["decimal"]
    has_point, has_comma = _POINT_DECIMAL.fullmatch(digits), _COMMA_DECIMAL.fullmatch(digits)
    if has_comma and (prefers_comma or not has_point):
        digits = digits.replace(".", "").replace(",", ".")
    elif not has_point:
        return None
    return Fraction(f"{digits.replace(',', '')}e{match['exponent'] or 0}") / divisor


def compare_without_algebra(gold: Answer, answer: Answer) -> bool | None:
    """Returns None if only algebra can decide."""
    if gold.unit and answer.unit and gold.unit.conflicts_with(answer.unit):
        return False
    if gold.numbers and answer.numbers:
        return _compare_numbers(gold, answer)
    if gold.value == answer.value:
        return True
    if gold.numbers:
        # A number times an unknown word is not that number, even if the number is 0.
        has_suffix = re.fullmatch(r"-?[\d.,]+ ?[^\W\d][^\d=\\]*", unwrap_text(answer.value))
        return False if has_suffix and not gold.may_be_formula else None
    if not _is_literal(gold.text):
        return None
    spelling = _get_spelling(gold.text)
    return _get_spelling(answer.text) in (spelling, re.sub(r"(?<=\w)_\d+$", "", spelling))


def _compare_numbers(gold: Answer, answer: Answer) -> bool:
    if any(number in gold.numbers for number in answer.numbers):
        return True
    for percentage, other in ((gold, answer), (answer, gold)):
        is_scaled = percentage.unit and any(n / 100 in other.numbers for n in percentage.numbers)
        if is_scaled and percentage.is_percentage and not other.is_percentage:
            return True
    return any(
        re.search("/|frac", exact.value) and is_rounded(exact.numbers[0], decimal.value)
        for exact, decimal in ((gold, answer), (answer, gold))
    )


def _is_literal(text: str) -> bool:
    content = unwrap_text(text).strip()
    if re.fullmatch(r"\\text\{[^\W\d_]{2}[\w ,.'-]*\}", text) or _LITERAL.fullmatch(content):
        return True
    return bool(_WORDS.fullmatch(content)) and content not in string.ascii_lowercase


def _get_spelling(text: str) -> str:
    return re.sub(r"[ {}()*]|\.(?!\d)", "", unwrap_text(text)).casefold()


def is_rounded(exact: Fraction, decimal: str) -> bool:
    """Returns whether `decimal` is the non-integer `exact`, rounded or cut to enough digits."""
    if exact.denominator == 1 or not re.fullmatch(r"-?\d*\.\d+", decimal):
        return False
    _, digits, exponent = Decimal(decimal).as_tuple()
    value, step = Fraction(decimal), Fraction(10) ** int(exponent)
    is_nearest = abs(value - exact) <= max(step / 2, abs(exact) / 10**15)  # a float's precision
    return len(digits) >= _MIN_ROUNDED_DIGITS and (is_nearest or int(exact / step) * step == value)
