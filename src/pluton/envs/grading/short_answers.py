"""Reads the rows of short-answer questions, and matches replies against accepted answers."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

from pluton.core.errors import UserError
from pluton.core.settings import as_list
from pluton.data.formats.tool_formats import decode_json_field
from pluton.envs.grading.answer_markers import normalize_answer
from pluton.envs.grading.extraction import (
    extract_stated_answers,
    get_first_field,
    is_value_present,
    quote_values,
)
from pluton.envs.grading.lazy_regex import compile_lazily
from pluton.envs.grading.unicode_text import UNSPACED, compile_word_regex, is_latin

FUNCTION_WORDS = frozenset(
    """is was are were it its he she they in on at of by to from for
    ist es est je هي هو 是 は""".split()  # noqa: SIM905
)
_SOURCE = (
    r"(?:(?:search )?(?:source|result|doc(?:ument)?|ref|cite|citation|page|quelle|fuente|fonte|bron"
    r"|zdroj)[sn]?|来源|出典|출처|المصدر)"
)
_NUMBERS = r"\d{1,3}(?:(?: ?[-\u2013,;:] ?| and |, (?:page|p\.) )\d{1,3})*+"
_CITATION = compile_lazily(
    rf"(?:\b(?:according to|per|see|from) |(?<=\]) and )?(?:\b{_SOURCE}:? ?)?"
    rf"\[?\[\^?(?:{_SOURCE}[:. ]*+)?{_NUMBERS}(?:†[^\]]{{0,80}})?\]\]?"
    rf"|\({_SOURCE}[:. ]*+{_NUMBERS}\)"
    r"|<sup>[\d,\[\] ]++</sup>|(?:(?<=[^\W\d]{3})|(?<=[.,]))[¹²³⁴-⁹][⁰¹²³⁴-⁹]?"
    r"|(?<=\])\(https?:[^\s)]*+\)",
    re.IGNORECASE,
)
_CJK_COUNTERS = frozenset("年 년 个 個 개 人 名 명 岁 歳 살 本 只 次 回".split())  # noqa: SIM905
_MAX_ANSWER_CHARACTERS = 1000  # characters


def extract_short_answers(text: str) -> list[str]:
    """Returns the marked answers, else all of `text`. It is empty if unclosed or too long."""
    marked_answers = extract_stated_answers(text)
    answers = [] if marked_answers is None else marked_answers or [text]
    return answers if sum(map(len, answers)) <= _MAX_ANSWER_CHARACTERS else []


def remove_citations(answer: str, accepted: list[str]) -> str:
    """Removes markers such as `[1]`, unless they are the entire answer or in an accepted one."""

    def replace_citation(match: re.Match[str]) -> str:
        return match[0] if any(match[0] in text for text in accepted) else " "

    if answer.isascii() and not any(bracket in answer for bracket in "[(<"):
        return answer
    remainder = _CITATION.sub(replace_citation, normalize_answer(answer))
    return remainder.strip() if any(map(str.isalnum, remainder)) else answer


def describe_answers(answers: list[str], accepted: list[str]) -> str:
    expected = f"{'one of ' * (len(accepted) > 1)}{quote_values(*accepted)}"
    return f"extracted {quote_values(*answers)}; expected {expected if accepted else 'abstention'}"


def are_answers_correct(answers: list[str], accepted: list[str], question_words: list[str]) -> bool:
    return bool(answers) and all(
        any(_is_answer_match(answer, expected, question_words) for expected in accepted)
        for answer in answers
    )


@lru_cache(maxsize=1024)  # a task's question and answers recur for each reply
def split_normalized_words(text: str) -> list[str]:
    """Returns words without case, accents, articles or punctuation, except in numbers and `C++`."""
    text = text.casefold()
    if not text.isascii():
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", normalize_answer(text)))
        text = unicodedata.normalize("NFC", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text)
    words = _compile_token_regex(is_latin(text)).findall(text.replace("&", " and "))
    return [word for word in words if word not in ("a", "an", "the")] or words


@cache
def _compile_token_regex(is_latin_text: bool) -> re.Pattern[str]:
    word = r"\w+" if is_latin_text else compile_word_regex(False).pattern
    letter = r"\w" if is_latin_text else rf"[^\W{UNSPACED}]"
    return re.compile(rf"(?<!{letter})-?\d+(?:\.\d+)?(?!{letter})|(?:{word})[+#]*")


def _is_answer_match(answer: str, expected: str, question_words: list[str]) -> bool:
    answer_words, expected_words = split_normalized_words(answer), split_normalized_words(expected)
    if answer_words == expected_words:
        return True
    if expected_words in (["yes"], ["no"]):
        starts_with_answer = re.match(rf"\W*{expected_words[0]}[,.]", answer, re.IGNORECASE)
        return bool(starts_with_answer) and not {"yes", "no", "or", "maybe"} & set(answer_words[1:])
    unit = answer_words[len(expected_words) :]
    has_unit = (
        unit
        and answer_words[: len(expected_words)] == expected_words
        and expected_words[0][-1].isdigit()
    )
    if has_unit and "".join(unit) in _CJK_COUNTERS:
        return True
    if has_unit and f" how many {' '.join(unit)} " in f" {' '.join(question_words)} ":
        return True
    # A sentence that consists of the question and the answer has no alternative guess, unless the
    # question itself lists the candidates.
    if set(expected_words) <= set(question_words) or "or" in question_words:
        return False
    word_count = len(expected_words)
    rest = (
        answer_words[word_count:]
        if answer_words[:word_count] == expected_words
        else answer_words[:-word_count]
        if answer_words[-word_count:] == expected_words
        else []
    )
    is_sentence = bool(FUNCTION_WORDS & set(rest)) and not {"and", "not"} & set(rest)
    completes_question = bool(rest) and question_words == ["who", *rest]
    return completes_question or (is_sentence and set(rest) <= FUNCTION_WORDS | set(question_words))


def parse_accepted_answers(task: dict[str, Any], error_hint: str = "") -> list[str]:
    """Returns the accepted answers. `error_hint` extends the error for a task that has none."""
    answer = get_first_field(task, "answer", "answers", "expected_answer")
    if isinstance(answer, str) and re.match(r"""\s*(?:\[\s*["'\]]|\[?\s*\{\s*["'])""", answer):
        answer = decode_json_field(answer, "answer")
    if isinstance(answer, dict) and "text" in answer:  # SQuAD's
        answer = answer["text"]
    elif isinstance(answer, dict):  # TriviaQA's
        names = [answer.get("value"), *as_list(answer.get("aliases") or [])]
        answer = list(filter(is_value_present, names)) or None
    raw_answers = [item.get("text") if isinstance(item, dict) else item for item in as_list(answer)]
    if not all(
        type(item) in (str, int, float, bool) and is_value_present(item) for item in raw_answers
    ):
        raise UserError(
            f"the task needs an `answer`, or a list of accepted ones{error_hint}. "
            "If the column has another name, map it with `fields`."
        )
    texts = [("no", "yes")[item] if isinstance(item, bool) else str(item) for item in raw_answers]
    if texts and not any(map(split_normalized_words, texts)):
        raise UserError(f"the `answer` {texts[0]!r} has no letter or digit.")
    return list(filter(split_normalized_words, texts))


def parse_passages(context: Any) -> list[tuple[str, str]]:
    """Returns (title, text) pairs. A title may be empty."""
    try:
        if isinstance(context, dict) and context:  # columnar, as on the Hugging Face Hub
            context = list(zip(context["title"], context["sentences"], strict=True))
        passages = as_list(context or [])
        return [("", p) if isinstance(p, str) else (str(p[0]), "".join(p[1])) for p in passages]
    except LookupError, TypeError, ValueError:
        raise UserError(
            "`context` must be a string, or a list of passages as in HotpotQA."
        ) from None
