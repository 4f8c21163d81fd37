"""Separates a value from its unit. A suffix that is not a known unit stays part of the value."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from pluton.envs.math import words as math_words
from pluton.envs.math.notation import unwrap_text

_MAX_UNIT_CHARACTERS = 80
_CJK = re.compile("[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")
_WORD = re.compile(r"°[CF]\b|[°%¢]|[^\W\d_]+")
_EXPONENT = re.compile(r"\^\{-?[1-4]\}|(?<=m)[23]\b")
_SUFFIX_START = re.compile(rf"(?<=[\d}})\]])(?!\d)|(?=\\text|[ °%]|{_CJK.pattern})")
_SUFFIX = re.compile(rf"(?:{_EXPONENT.pattern}|[^\W\d_]|[ °%¢/().'*-])++")
_UNIT_FRACTION = re.compile(r"\\frac\{(\\text\{[^{}]*\})\}\{(\\text\{[^{}]*\}(?:\^\{\d\})?)\}")
_MERIDIEM = re.compile(r"^ +([ap])\.?m\.? *$", re.IGNORECASE)
_LATEX_SYMBOLS = {r"\mu ": "μ", r"\mu": "μ", r"\Omega": "Ω", r"\AA": "Å", r"\cdot": " ", "° ": "°"}


@dataclass(frozen=True, slots=True)
class Unit:
    first_word: str
    exponents: tuple[str, ...]
    may_be_variable: bool

    @property
    def names(self) -> frozenset[str]:
        """The measurement units that `first_word` may denote. A count noun has none."""
        return _get_unit_names(self.first_word)

    def conflicts_with(self, other: "Unit") -> bool:
        names, other_names = self.names, other.names
        both = names | other_names
        is_temperature = "degree" in both and both & {"celsius", "fahrenheit"}
        if names and other_names and not names & other_names and not is_temperature:
            return True
        return bool(self.exponents and other.exponents and self.exponents != other.exponents)


def split_unit(text: str, context: str = "") -> tuple[str, Unit | None]:
    """Splits a normalized answer. Nouns in `context`, the question, count as units too."""
    for match in _SUFFIX_START.finditer(text, max(1, len(text) - _MAX_UNIT_CHARACTERS)):
        value, suffix = text[: match.start()].rstrip(), text[match.start() :]
        is_after_value = re.search(r"[\d}]|\\pi", value) and not value.endswith((*"+-*/=,(", "dot"))
        if is_after_value and (unit := parse_unit(suffix, context, value[-1].isdigit())):
            return value, unit
    return text, None


def parse_unit(suffix: str, context: str = "", follows_digit: bool = True) -> Unit | None:
    is_text = "\\text" in suffix or "°" in suffix
    text = unwrap_text(_UNIT_FRACTION.sub(r"\1/\2", suffix)).replace("o'clock", "clock")
    text = _MERIDIEM.sub(lambda match: f" {match[1].upper()}M", text)
    for command, symbol in _LATEX_SYMBOLS.items():
        text = text.replace(command, symbol)
    if not _SUFFIX.fullmatch(text) or not (words := _WORD.findall(text)):
        return None
    if text.count("(") != text.count(")") or text.lstrip().startswith(("-", "*", "^")):
        return None
    if math_words.OPERATOR_PHRASE.match(text.strip()):
        return None
    may_be_variable = not is_text and all(len(word) <= 2 and word.isalpha() for word in words)
    if may_be_variable and not _CJK.search(text):
        is_separated = follows_digit and suffix.startswith(" ")
        is_compound = "/" in text and words[-1] in ("s", "h")
        has_variable = any(len(word) == 1 or word in math_words.VARIABLE_PRODUCTS for word in words)
        if has_variable and not is_compound and not (is_separated and len(words) == 1):
            return None
    if not _is_unit_phrase(words, context):
        return None
    measures = (word for word in words if word.lower() not in ("square", "cubic", "sq", "cu"))
    return Unit(next(measures, ""), tuple(re.findall(r"\d", text)), may_be_variable)


def _is_unit_phrase(words: list[str], context: str) -> bool:
    """The phrase ends in a noun or a qualifier, and connectors and adjectives may precede that."""
    *modifiers, head = words
    if any(map(_is_operator, words)) or head in ("per", "pro", "por", "par", "des"):
        return False
    return (head.lower() in math_words.QUALIFIERS or _is_unit_noun(head, context)) and all(
        word.lower() in math_words.CONNECTORS | math_words.QUALIFIERS
        or _is_unit_noun(word, context)
        or word.lower() in load_english_words("adjective")
        for word in modifiers
    )


def _is_operator(word: str) -> bool:
    return word.lower() in math_words.SCALE_FACTORS or bool(
        math_words.OPERATOR_WORD.fullmatch(word)
    )


def _is_unit_noun(word: str, context: str) -> bool:
    if word in math_words.UNIT_SYMBOLS or word in math_words.OTHER_SYMBOLS:
        return True
    if _CJK.match(word):
        return _is_cjk_unit(word, context)
    word = word.lower()
    stems = {word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)}
    stems = {stem for stem in (*stems, re.sub("ves$", "f", word)) if len(stem) > 2}
    return (
        bool(stems & math_words.COUNT_NOUNS or stems & load_english_words("noun"))
        or bool(stems & _load_cldr_units().keys())
        or (len(word) > 3 and any(re.search(rf"(?i)\b{stem}", context) for stem in stems))
    )


def _is_cjk_unit(word: str, context: str) -> bool:
    """Matches a counter or unit and the noun after it, as in 个苹果, or a noun of the question."""
    for length in range(len(word), 0, -1):
        if word[:length] in math_words.CJK_COUNTERS or word[:length] in _load_cldr_units():
            noun = word[length:]
            return len(noun) <= 6 and not math_words.CJK_OPERATOR.search(noun)
    return word in context and not math_words.CJK_OPERATOR.search(word)


def _get_unit_names(word: str) -> frozenset[str]:
    if word in math_words.UNIT_SYMBOLS:
        return frozenset([math_words.UNIT_SYMBOLS[word]])
    if word.lower() in ("dollar", "dollars", "euro", "euros", "cent", "cents"):
        return _get_unit_names(word.lower())
    return frozenset(_load_cldr_units().get(word.lower(), ()))


@cache
def load_english_words(part_of_speech: str) -> frozenset[str]:
    path = files("wonderwords") / "assets" / f"{part_of_speech}list.txt"
    return frozenset(path.read_text(encoding="utf-8").lower().splitlines())


@cache
def _load_cldr_units() -> dict[str, set[str]]:
    """Maps each word of a unit's name to base units: `mile` for `speed-mile-per-hour`."""
    from babel import localedata

    units: dict[str, set[str]] = {}
    for language in math_words.LANGUAGES:
        for identifier, forms in localedata.load(language)["unit_patterns"].items():
            base = re.sub("^(?:square|cubic)-", "", identifier.partition("-")[2]).partition("-")[0]
            for pattern in _iterate_strings(forms):
                words = re.findall(r"[^\W\d_]+", pattern.lower())
                for word in words:
                    if len(word) > 2 or _CJK.match(word):
                        units.setdefault(word, set()).update([base] if len(words) == 1 else [])
    return units


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | tuple):  # a tuple pairs an alias with its overrides
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
