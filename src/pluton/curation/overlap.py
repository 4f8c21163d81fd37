"""Detects eval contamination by the fraction of a question's word n-grams that a chat has."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pluton.core.errors import UserError, error_context
from pluton.core.messages import Conversation
from pluton.core.settings import as_list
from pluton.data.formats.conversations import RowReader
from pluton.data.io.rows import read_rows
from pluton.data.settings import DataSource

NGRAM_SIZE = 8  # words
_SHORT_QUESTION_LENGTHS = range(5, NGRAM_SIZE)  # in words; still unlikely to match by chance
_MAX_QUESTIONS_PER_NGRAM = 20  # an n-gram in more questions is a shared instruction
UNSPACED_CHARACTERS = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{UNSPACED_CHARACTERS}]|[^\W_{UNSPACED_CHARACTERS}]+")
_ASCII_SEPARATOR_TABLE = {code: " " for code in range(128) if not chr(code).isalnum()}


class EvalQuestion(NamedTuple):
    location: str
    text: str


def split_normalized_words(text: str) -> list[str]:
    """Drops case, punctuation and spacing. Each Chinese or Japanese character is one word."""
    if text.isascii():
        return text.lower().translate(_ASCII_SEPARATOR_TABLE).split()
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def iter_word_ngrams(words: Sequence[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[shift:] for shift in range(size)), strict=False)


def read_questions(sources: Sequence[DataSource]) -> list[EvalQuestion]:
    questions = []
    for source in sources:
        for row in read_rows(source.data, source.fields):
            with error_context(row.location):
                questions += [
                    EvalQuestion(row.location, text) for text in extract_questions(row.values)
                ]
    return questions


def extract_questions(row: dict[str, Any]) -> list[str]:
    try:
        return [m.content for m in RowReader(row).read_prompt().messages if m.role == "user"]
    except UserError:
        if texts := _extract_nonstandard_questions(row):
            return texts
        raise


def _extract_nonstandard_questions(row: dict[str, Any]) -> list[str]:
    question = row.get("question")
    if isinstance(question, dict) and isinstance(question.get("stem"), str):  # as in ARC
        return [question["stem"]]
    if isinstance(question, list) and all(isinstance(turn, list) for turn in question):  # BFCL
        return [text for turn in question for text in extract_questions({"messages": turn})]
    for key in ("text", "input", "query", "turns", "problem_statement", "sql_prompt"):
        texts = as_list(row.get(key))
        if texts and all(isinstance(text, str) for text in texts):
            return texts
    return []


class OverlapIndex:
    def __init__(self, questions: Sequence[EvalQuestion], max_overlap: float) -> None:
        self._max_overlap = max_overlap
        self._location_by_text = {
            " ".join(split_normalized_words(text)): location
            for location, text in reversed(questions)
        }
        self._location_by_text.pop("", None)
        self._locations = list(self._location_by_text.values())
        self._short_sizes = {text.count(" ") + 1 for text in self._location_by_text} & set(
            _SHORT_QUESTION_LENGTHS
        )
        questions_by_ngram: dict[int, list[int]] = defaultdict(list)
        for index, text in enumerate(self._location_by_text):
            for ngram in set(iter_word_ngrams(text.split(), NGRAM_SIZE)):
                questions_by_ngram[hash(ngram)].append(index)
        max_count = max(2, min(_MAX_QUESTIONS_PER_NGRAM, len(self._location_by_text) // 4))
        self._questions_by_ngram = {
            ngram: indices
            for ngram, indices in questions_by_ngram.items()
            if len(indices) <= max_count
        }
        self._ngram_counts = Counter(
            index for indices in self._questions_by_ngram.values() for index in indices
        )

    def find_overlap(self, chat: Conversation) -> str | None:
        matched_ngrams: set[int] = set()
        is_first_message = True
        for message in chat.messages:
            words = split_normalized_words(message.content)
            # A short question counts only in the first message, so a later "yes" cannot match.
            if message.role == "user" and (is_first_message or len(words) >= NGRAM_SIZE):
                sizes, is_first_message = self._short_sizes if is_first_message else (), False
                for part in (
                    words,
                    *(ngram for size in sizes for ngram in iter_word_ngrams(words, size)),
                ):
                    if location := self._location_by_text.get(" ".join(part)):
                        return f"it asks {location}"
            words += split_normalized_words(message.reasoning)
            matched_ngrams |= self._questions_by_ngram.keys() & map(
                hash, iter_word_ngrams(words, NGRAM_SIZE)
            )
        counts = Counter(
            index for ngram in matched_ngrams for index in self._questions_by_ngram[ngram]
        )
        fraction, index = max(
            ((n / self._ngram_counts[i], i) for i, n in counts.items()), default=(0, 0)
        )
        return (
            f"it holds {fraction:.0%} of {self._locations[index]}"
            if fraction > self._max_overlap
            else None
        )
