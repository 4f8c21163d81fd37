"""Rewrites Unicode, ASCII and LaTeX spellings of an answer in one LaTeX notation."""

# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

type _Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

SPACED_DIGITS = r"(?<![\w.^])[1-9]\d{0,2}(?:[ '_]\d{3})+(?![\d/])"

# NFKC would lose the meaning of some of these, and leaves the others as they are.
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑‒", "-")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("·⋅∙", r"\cdot ")
    | dict.fromkeys("º˚", "°")
    | dict.fromkeys("、،", ", ")
    | dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", "")
    | {symbol: rf"\mathbb{{{letter}}}" for symbol, letter in zip("ℝℤℚℕℂ", "RZQNC", strict=True)}
    | {"×": r"\times ", "÷": r"\div ", "±": r"\pm ", "∞": r"\infty ", "π": r"\pi ", "∗": "*"}
    | dict.fromkeys("ħℏ", r"\hbar ")
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "}
    | {"∪": r"\cup ", "∩": r"\cap ", "∅": r"\emptyset ", "⟨": r"\langle ", "⟩": r"\rangle "}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] "}
    | {"٫": ".", "٬": ",", "٪": "%", "。": ". ", "’": "'", "“": '"', "”": '"'}
)
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_PARENTHESIZED = r"\(((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+)\)"
_FUNCTIONS = "sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|cot|sec(?=[ ^(][a-z(\\d])|csc|ln|log(?=[_( ])|exp"
_SCALE_WORDS_BY_INITIAL = {"k": "thousand", "m": "million", "b": "billion"}
_TEXT = re.compile(rf"\\text{_BRACED}")


def _compile_rules(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[_Rule]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _apply_rules(rules: list[_Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _fold_unicode(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)


def _format_repeating_decimal(match: re.Match[str]) -> str:
    integer_part, fixed, period = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    numerator = int(integer_part + fixed + period) - int(integer_part + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


_UNICODE_RULES = _compile_rules(
    (
        "[⁰¹²³⁴-⁹]+⁄[₀-₉]+|[¼-¾⅐-⅞]",
        lambda match: rf"\frac{{{_fold_unicode(match[0]).replace('/', '}{')}}}",
    ),
    ("[⁰¹²³⁴-⁹⁺⁻ⁿⁱˣ]+", lambda match: f"^{{{_fold_unicode(match[0])}}}"),
    ("[₀-₉ₙ]+", lambda match: f"_{{{_fold_unicode(match[0])}}}"),
    (r"(?:\d[\u0304\u0305])+", lambda match: rf"\overline{{{match[0][::2]}}}"),
    (r"(\d)\u0307", r"\\dot{\1}"),
    (r"(?![0-9])\d", lambda match: str(int(match[0]))),
)
_MARKUP_RULES = _compile_rules(
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|it|sf)|mbox)\s*\{", r"\\text{"),
    (rf"\\(?:mathbf|boldsymbol|bm|boxed|underline|num|(?:text)?color\{{\w+\}})\s*{_BRACED}", r"\1"),
    (rf"\\[hv]?phantom\s*{_BRACED}|\\(?:left|right|[bB]igg?[lr]?|displaystyle)\b\.?|\\!\s*", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"(\\\\)|\\[,;: ]|\\q?quad\b|(?<!^)~", lambda match: match[1] or " "),
    # After a currency sign, `K` and `m` are scale words and not kelvins and meters.
    (
        r"((?:\\\$|[€£]) ?\d[\d.,]*+) ?(?:\\text\{ ?([kKmMB]) ?\}|([kKmMB])(?=$|[ .,*]))",
        lambda match: f"{match[1]} {_SCALE_WORDS_BY_INITIAL[(match[2] or match[3]).lower()]}",
    ),
    (r"(?<!\\)\\[()\[\]]|(?:\b(?:US|R))?\\?[$€£¥₩₹]|\\(?:euro|pounds)\b|[`\"]", ""),
    (r"(?<![\w)}])\*\*|\*\*(?![\w({-])", ""),  # Markdown's bold, and not Python's power
    (r"\^\s*\\circ|\^\{\s*\\circ\s*\}|\\(?:text)?degree\b", "°"),
    (r"\\%", "%"),
    (r"\s+", " "),
)
_NUMBER_RULES = _compile_rules(
    (r"\\text\{([-+\d.,/ ]*|[ei])\}", r"\1"),
    (r"(?<=\d)\^\{(?:\\text\{)?(?:st|nd|rd|th)\}+", ""),
    (r"(?<!\d)0\{,\}", "0."),
    (r"(?<![\d.])(\d+)\{,\}(?!\d{3}(?!\d))(?!\d\d\{,\})", r"\1."),
    (r"\{([,.])\}", r"\1"),
    (SPACED_DIGITS, lambda match: re.sub(r"\D", "", match[0])),
    (r"\.\d{3}(?: \d{3})*(?: \d{1,3})\b", lambda match: match[0].replace(" ", "")),
    (r"(\d*)[.,](\d*)(\\(?:overline|bar) ?(?:\{\d+\}|\d))", _format_repeating_decimal),
    (r"(\d*)[.,](\d*)(\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)*)", _format_repeating_decimal),
    (r"(\d+)[.,](\d*)\((\d+)\)(?= ?$)", _format_repeating_decimal),
    (
        r"(\d+)[.,](\d{0,6}?)(\d{1,12}?)\3+(?<=\d{3}) ?(?:\.\.\.|\\[lc]?dots)",
        _format_repeating_decimal,
    ),
    (r"\\frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
    (r"(?<![\w.^/])(\d+)(?: |又|と)(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d) ?(?:\\text\{ ?and a half ?\}|and a half\b)", r"\\frac{1}{2}"),
    (r"\\varnothing|\\\{ ?\\\}|^\{ ?\}$", r"\\emptyset"),
    (r"(?:(?<!\.)\.)?[ ,;]*$", ""),
)
_ASCII_RULES = _compile_rules(
    (rf"(?<![\\A-Za-z{{])({_FUNCTIONS})(?![A-Za-z])|(?<=\{{)(pi|sqrt)\b", r"\\\1\2"),
    (r"\*\*", "^"),
    (r"<=|\\leqslant", r"\\le "),
    (r">=|\\geqslant", r"\\ge "),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"\^ ?(-?\d+(?:\.\d+)?|-[a-z])", r"^{\1}"),
    (r"(?<=\d) ?[x*] ?(?=10\^)", r"\\times "),
    (r"(\\sqrt(?:\[\d\])?) ?(\d+(?:\.\d+)?|\\pi|[A-Za-z])", r"\1{\2}"),
)
_PARENTHESIZED_ARGUMENT = re.compile(rf"(\\sqrt(?:\[\d\])?|\^) ?{_PARENTHESIZED}")


def normalize_unicode(text: str) -> str:
    return text if text.isascii() else _fold_unicode(_apply_rules(_UNICODE_RULES, text))


def normalize_prose(text: str) -> str:
    """Removes markup, and leaves words and punctuation as they are."""
    text = normalize_unicode(text)
    if "\\" in text or "{" in text:
        return unwrap_text(_apply_rules(_MARKUP_RULES[:-1], text)).replace("{,}", ",")
    return re.sub(r"[$€£¥₩₹`]|\*\*", "", text)


@lru_cache(maxsize=4096)
def normalize_answer(text: str) -> str:
    """Removes delimiters, styles and currency signs, and writes each construct in one way."""
    if re.fullmatch("-?[0-9]+", text):
        return text
    text = _apply_rules(_MARKUP_RULES, normalize_unicode(text)).strip(" '")
    text = _apply_rules(_ASCII_RULES, _apply_rules(_NUMBER_RULES, text))
    count = 1
    while count:
        text, count = _PARENTHESIZED_ARGUMENT.subn(r"\1{\2}", text)
    return text.strip()


def unwrap_text(text: str) -> str:
    r"""Replaces each `\text{...}` with its content."""
    return _TEXT.sub(r"\1", text).replace("  ", " ")
