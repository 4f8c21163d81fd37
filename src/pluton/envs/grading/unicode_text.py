"""Script-aware text handling for graders: normalization, words and sentences."""
# ruff: noqa: RUF001 (non-ASCII punctuation is the subject of this module)

import re
import unicodedata
from functools import cache
from itertools import chain

from pluton.envs.grading.lazy_regex import compile_lazily

_HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_HIRAGANA, _KATAKANA = "\u3041-\u3096\u309d-\u309f", "\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"
_SOUTHEAST_ASIAN = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
UNSPACED = _HAN + _HIRAGANA + _KATAKANA + _SOUTHEAST_ASIAN  # scripts without word separators
HANGUL = "\uac00-\ud7a3"

_ASCII_FORMS = {
    **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full-width forms
    **{chr(zero + n): str(n) for zero in (0x660, 0x6F0, 0x966) for n in range(10)},
    **{chr(0x2460 + n): str(n + 1) for n in range(9)},  # circled digits
    **{chr(0x24B6 + n): chr(ord("A") + n) for n in range(26)},  # circled letters
    **dict(zip("。｡۔।、､،؛؟【】〔〕−٫", "....,,,;?[][]-.", strict=True)),
    **dict.fromkeys("「」『』«»„“”", '"'),
    **dict.fromkeys("‘’", "'"),
    **dict.fromkeys("\u00a0\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2066\u2067\u2069\ufeff", ""),
    # Arabic vowel marks and tatweel are optional in writing.
    **dict.fromkeys(map(chr, (0x640, *range(0x64B, 0x653))), ""),
}
_HAS_ASCII_FORM = compile_lazily(f"[{''.join(_ASCII_FORMS)}]")
_ASCII_WORD = compile_lazily(r"\w+")
_NON_LATIN = compile_lazily("[^\0-\u02ff\u2000-\u200b\u200e-\u2bff]")

_ABBREVIATIONS = (
    r"[A-Zz]",
    "Mr|Ms|Dr|St|Jr|Sr|vs|Nr|ca|tj",
    r"Mrs|Inc|Sra|Dra|Mme|Sig|Ing|bzw|dhr|tzv|\w\.\w",
    r"Prof|Dott|bijv|např|d\. h",
)  # grouped by length, because a lookbehind must have a fixed width
_NOT_ABBREVIATION = "".join(rf"(?<!\b(?:{group})\.)" for group in _ABBREVIATIONS)
_MONTH = "Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
_SENTENCE_END = compile_lazily(
    rf"[.!?](?=[\"'”“’»«)\]*]{{0,4}}\s){_NOT_ABBREVIATION}(?<!\bd\.(?= h\.))"
    rf"(?!(?<=\d\.) (?:{_MONTH}|Jahrhunderts?|století)\b)"  # a German or Czech ordinal
)
_NON_LATIN_SENTENCE_END = compile_lazily(
    r"[。｡！？।॥؟۔։።፧။។‼⁇⁈⁉](?![」』](?:と|って))|．(?!\d)"
    rf"|[.!?](?:(?<=[{UNSPACED}].)(?![a-z0-9])|(?<!\d\.)(?=[{UNSPACED}]))"
    r"|\s(?<=[\u0e01-\u0eff]{6}\s)\s*+(?=[\u0e01-\u0eff]{6})"  # Thai and Lao end one with a space
)


def normalize_forms(text: str) -> str:
    """Applies NFC, and maps full-width forms, digits and punctuation of other scripts to ASCII."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", text)
    return _HAS_ASCII_FORM.sub(lambda match: _ASCII_FORMS[match[0]], text)


def fold_text(text: str) -> str:
    return normalize_forms(text).casefold()


@cache
def _get_mark_class() -> str:
    """Combining marks and joiners are parts of words, but `re` excludes them from `\\w`."""
    characters = map(chr, chain(range(0x300, 0x2000), (0x3099, 0x309A)))
    marks = "".join(c for c in characters if unicodedata.category(c).startswith("M"))
    return f"[{marks}\u200c\u200d]"


@cache
def get_word_pattern() -> str:
    """Returns a pattern for one word of a script that separates words with spaces."""
    return rf"[^\W{UNSPACED}]++(?:{_get_mark_class()}++[^\W{UNSPACED}]*+)*+"


@cache
def compile_word_regex(groups_characters: bool) -> re.Pattern[str]:
    cluster = rf"(?=\w)[{UNSPACED}]{_get_mark_class()}*+"
    groups = rf"[{_KATAKANA}]++|[{_HIRAGANA}]{{1,2}}|(?:(?=[{_SOUTHEAST_ASIAN}]){cluster}){{1,3}}|"
    return re.compile(f"{get_word_pattern()}|{groups if groups_characters else ''}{cluster}")


def is_latin(text: str) -> bool:
    return text.isascii() or not _NON_LATIN.search(text)


def split_words(text: str) -> list[str]:
    """In an unspaced script, each character with its combining marks is one item."""
    return (_ASCII_WORD if is_latin(text) else compile_word_regex(False)).findall(text)


def count_words(text: str) -> int:
    """One word is a Han character, a katakana run, two hiragana or three Thai letters."""
    return len((_ASCII_WORD if is_latin(text) else compile_word_regex(True)).findall(text))


def count_occurrences(word: str, text: str) -> int:
    """Counts whole words. Korean particles and Arabic proclitics may be attached to `word`."""
    word, text = fold_text(word).strip(), fold_text(text)
    if not word or word not in text:
        return 0
    if text.isascii():
        return len(re.findall(rf"(?<!\w){re.escape(word)}(?!\w)", text))
    if re.search(f"[{UNSPACED}]", word):
        return text.count(word)
    mark = _get_mark_class()
    prefix = "[وف]?(?:[بك]?ال|لل|[بكل])?" if re.match("[\u0621-\u064a]{3}", word) else ""
    start, end = rf"(?<![^\W{UNSPACED}])(?<!{mark})", rf"(?![^\W{UNSPACED}{HANGUL}]|{mark})"
    return len(re.findall(f"{start}{prefix}{re.escape(word)}{end}", text))


def split_sentences(text: str) -> list[str]:
    if not text.isascii():
        text = _NON_LATIN_SENTENCE_END.sub("! ", text)
    return [part for part in _SENTENCE_END.split(text) if any(map(str.isalpha, part))]
