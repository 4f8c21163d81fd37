"""The verifiable instructions of IFEval (Zhou et al. 2023), and some of IFBench's training set.

Each checker takes the stripped reply and the task's `kwargs`, so its parameter names are fixed.
"""
# ruff: noqa: RUF001 (punctuation of other scripts)

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta

from pluton.data.language import detect_text_language
from pluton.envs.grading.extraction import split_folded_words, strip_code_fence
from pluton.envs.grading.unicode_text import (
    count_occurrences,
    count_words,
    fold_text,
    get_word_pattern,
    is_latin,
    normalize_forms,
    split_sentences,
)

Relation = Literal["less than", "at least"]
NonNegativeInt = Annotated[int, Meta(ge=0)]
NonBlankString = Annotated[str, Meta(pattern=r"\S")]
NonBlankStrings = Annotated[list[NonBlankString], Meta(min_length=1)]
Character = Annotated[str, Meta(min_length=1, max_length=1)]

_COMMAS = ",，、､﹐﹑︐︑،՝፣၊"
_FULL_STOPS = ".．。｡।॥۔։።။។"
_EXCLAMATION_MARKS = "!！﹗¡‼⁉⁈"
_QUOTATION_MARKS = ('""', "＂＂", "“”", "„“", "„”", "«»", "»«", "「」", "『』")
_BULLET = re.compile(r"\*[^*]|-(?!-)")
_HIGHLIGHT = re.compile(r"\*\*([^\n*]+)\*\*|\*([^\n*]+)\*")
_CONSTRAINED_RESPONSES = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
_COMMON_ENGLISH_WORD = re.compile(r"\b(?:the|there|this|that|you|and|with|hello|thanks)\b")


@dataclass(frozen=True, slots=True)
class CountResult:
    """The result of an instruction that limits a count."""

    is_followed: bool
    count: int

    def __bool__(self) -> bool:
        return self.is_followed


def _compare_count(count: int, relation: Relation | Literal["exactly"], limit: int) -> CountResult:
    if relation == "exactly":
        return CountResult(count == limit, count)
    return CountResult(count < limit if relation == "less than" else count >= limit, count)


def _forbid_characters(characters: str) -> Callable[[str], CountResult]:
    return lambda text: _compare_count(sum(map(text.count, characters)), "exactly", 0)


@cache
def _compile_compound_regex(is_latin_text: bool) -> re.Pattern[str]:
    word = r"\w+" if is_latin_text else get_word_pattern()
    return re.compile(f"{word}(?:['’-]{word})*")


def _split_compounds(text: str) -> list[str]:
    """Returns the words of spaced scripts, where an apostrophe or a hyphen joins two parts."""
    return _compile_compound_regex(is_latin(text)).findall(text)


def _split_parts(text: str, divider: str) -> list[str]:
    """Returns the non-empty parts, or no parts if one between two dividers is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def _split_paragraphs(text: str) -> list[str]:
    return [part for part in text.replace("\r\n", "\n").split("\n\n") if part.strip()]


def _starts_with_word(text: str, word: str) -> bool:
    expected_words = split_folded_words(word)
    return split_folded_words(text)[: len(expected_words)] == expected_words


def _ends_with_word(text: str, word: str) -> bool:
    expected_words = split_folded_words(word)
    return split_folded_words(text)[-len(expected_words) :] == expected_words


def _is_english(text: str) -> bool:
    """Uses `best_effort` only given common English words, as it labels any letters English."""
    text = text.lower()
    return detect_text_language(text, best_effort=bool(_COMMON_ENGLISH_WORD.search(text))) == "en"


def _has_keywords(text: str, keywords: NonBlankStrings) -> bool:
    text = fold_text(text)
    return all(fold_text(keyword) in text for keyword in keywords)


def _check_keyword_frequency(
    text: str, keyword: NonBlankString, frequency: NonNegativeInt, relation: Relation
) -> CountResult:
    return _compare_count(fold_text(text).count(fold_text(keyword).strip()), relation, frequency)


def _check_forbidden_words(text: str, forbidden_words: NonBlankStrings) -> bool:
    return not any(count_occurrences(word, text) for word in forbidden_words)


def _check_letter_frequency(
    text: str, letter: Character, let_frequency: NonNegativeInt, let_relation: Relation
) -> CountResult:
    return _compare_count(text.lower().count(letter.lower()), let_relation, let_frequency)


def _is_in_language(text: str, language: NonBlankString) -> bool:
    return detect_text_language(text) == language


def _check_sentence_count(
    text: str, num_sentences: NonNegativeInt, relation: Relation
) -> CountResult:
    return _compare_count(len(split_sentences(text)), relation, num_sentences)


def _check_paragraph_count(text: str, num_paragraphs: NonNegativeInt) -> CountResult:
    return _compare_count(len(_split_parts(text, "***")), "exactly", num_paragraphs)


def _check_word_count(text: str, num_words: NonNegativeInt, relation: Relation) -> CountResult:
    return _compare_count(count_words(text), relation, num_words)


def _check_paragraph_first_word(
    text: str,
    num_paragraphs: NonNegativeInt,
    nth_paragraph: Annotated[int, Meta(ge=1)],
    first_word: NonBlankString,
) -> bool:
    paragraphs = _split_paragraphs(text)
    has_paragraph = nth_paragraph <= len(paragraphs) == num_paragraphs
    return has_paragraph and _starts_with_word(paragraphs[nth_paragraph - 1], first_word)


def _has_placeholders(text: str, num_placeholders: NonNegativeInt) -> CountResult:
    placeholders = re.findall(r"\[([^\[\]\n]*)\]", normalize_forms(text))
    return _compare_count(
        sum(bool(inner.strip()) for inner in placeholders), "at least", num_placeholders
    )


def _has_postscript(text: str, postscript_marker: NonBlankString) -> bool:
    text = normalize_forms(text)
    marker = re.escape(normalize_forms(postscript_marker).strip()).replace(r"\.", r"\. ?")
    match = re.search(rf"(?<!\w){marker}", text, re.IGNORECASE)
    return bool(match and re.search(r"\w", text[match.end() :]))


def _check_bullet_count(text: str, num_bullets: NonNegativeInt) -> CountResult:
    count = sum(bool(_BULLET.match(line.strip())) for line in text.splitlines())
    return _compare_count(count, "exactly", num_bullets)


def _has_highlights(text: str, num_highlights: NonNegativeInt) -> CountResult:
    count = sum(bool("".join(groups).strip()) for groups in _HIGHLIGHT.findall(text))
    return _compare_count(count, "at least", num_highlights)


def _has_sections(
    text: str, section_spliter: NonBlankString, num_sections: NonNegativeInt
) -> CountResult:
    count = len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d", text))
    return _compare_count(count, "at least", num_sections)


def _is_json(text: str) -> bool:
    try:
        json.loads(strip_code_fence(text), parse_int=str, parse_constant=int)  # `int` rejects NaN
    except ValueError, RecursionError:
        return False
    return True


def _has_title(text: str) -> bool:
    # Inside a line, Chinese title marks enclose the name of another work.
    text = re.sub(r"(?m)^[#* ]*+《(.*)》[* \r]*+$", r"<<\1>>", text) if "《" in text else text
    text = normalize_forms(text)
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.splitlines())
    return any(title.strip("<> \t") for title in titles)


def _has_two_responses(text: str) -> bool:
    parts = _split_parts(text, "******")
    return len(parts) == 2 and parts[0] != parts[1]


def _check_repeated_prompt(text: str, prompt_to_repeat: NonBlankString) -> bool:
    return fold_text(text).startswith(fold_text(prompt_to_repeat).strip())


def _check_end_phrase(text: str, end_phrase: NonBlankString) -> bool:
    return fold_text(text).strip('" ').endswith(fold_text(end_phrase).strip().rstrip('" '))


def _check_capital_word_count(
    text: str, capital_frequency: NonNegativeInt, capital_relation: Relation
) -> CountResult:
    return _compare_count(
        sum(map(str.isupper, _split_compounds(text))), capital_relation, capital_frequency
    )


def _check_first_word(text: str, first_word: NonBlankString) -> bool:
    return _starts_with_word(text, first_word)


def _check_last_word(text: str, last_word: NonBlankString) -> bool:
    return _ends_with_word(text, last_word)


def _check_sentence_first_words(text: str, first_word: NonBlankString) -> bool:
    return {_starts_with_word(sentence, first_word) for sentence in split_sentences(text)} == {True}


def _check_sentence_last_words(text: str, last_word: NonBlankString) -> bool:
    return {_ends_with_word(sentence, last_word) for sentence in split_sentences(text)} == {True}


def _check_lowercase_word_count(text: str, N: NonNegativeInt) -> CountResult:
    return _compare_count(sum(map(str.islower, _split_compounds(text))), "less than", N + 1)


def _check_letter_count(text: str, N: NonNegativeInt, relation: Relation) -> CountResult:
    return _compare_count(sum(map(str.isalpha, text)), relation, N)


def _check_single_keyword(text: str, keyword: NonBlankString) -> CountResult:
    return _compare_count(count_occurrences(keyword, text), "exactly", 1)


def _check_forbidden_keyword(text: str, keyword: NonBlankString) -> CountResult:
    return _compare_count(count_occurrences(keyword, text), "exactly", 0)


INSTRUCTION_CHECKERS: dict[str, Callable[..., bool | CountResult]] = {
    "keywords:existence": _has_keywords,
    "keywords:frequency": _check_keyword_frequency,
    "keywords:forbidden_words": _check_forbidden_words,
    "keywords:letter_frequency": _check_letter_frequency,
    "language:response_language": _is_in_language,
    "length_constraints:number_sentences": _check_sentence_count,
    "length_constraints:number_paragraphs": _check_paragraph_count,
    "length_constraints:number_words": _check_word_count,
    "length_constraints:nth_paragraph_first_word": _check_paragraph_first_word,
    "detectable_content:number_placeholders": _has_placeholders,
    "detectable_content:postscript": _has_postscript,
    "detectable_format:number_bullet_lists": _check_bullet_count,
    "detectable_format:constrained_response": lambda text: (
        sum(v in text for v in _CONSTRAINED_RESPONSES) == 1
    ),
    "detectable_format:number_highlighted_sections": _has_highlights,
    "detectable_format:multiple_sections": _has_sections,
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": _has_two_responses,
    "combination:repeat_prompt": _check_repeated_prompt,
    "startend:end_checker": _check_end_phrase,
    "startend:quotation": lambda text: len(text) > 1 and text[0] + text[-1] in _QUOTATION_MARKS,
    "change_case:capital_word_frequency": _check_capital_word_count,
    "change_case:english_capital": lambda text: text.isupper() and _is_english(text),
    "change_case:english_lowercase": lambda text: text.islower() and _is_english(text),
    "punctuation:no_comma": _forbid_characters(_COMMAS),
    # IFBench's
    "first_word:first_word_answer": _check_first_word,
    "first_word:first_word_sent": _check_sentence_first_words,
    "last_word:last_word_answer": _check_last_word,
    "last_word:last_word_sent": _check_sentence_last_words,
    "count:lowercase_counting": _check_lowercase_word_count,
    "letters:letter_counting": _check_letter_count,
    "letters:letter_counting2": _check_letter_frequency,
    "keywords:word_once": _check_single_keyword,
    "keywords:word_count_different_numbers": _check_keyword_frequency,
    "keywords:exclude_word_harder": _check_forbidden_keyword,
    "paragraphs:paragraphs": lambda text: _check_paragraph_count(text, 2),
    "paragraphs:paragraphs2": lambda text: len(_split_paragraphs(text)) == 2,
    "punctuation:punctuation_dot": _forbid_characters(_FULL_STOPS),
    "punctuation:punctuation_exclamation": _forbid_characters(_EXCLAMATION_MARKS),
}
