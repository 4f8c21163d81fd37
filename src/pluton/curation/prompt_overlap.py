"""Finds training prompts that contain a held-out question.

It adds to `overlap`'s n-gram test what a check that is on by default needs to avoid false
positives: numbers and symbols must agree, and a shared template or passage is not sufficient.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

from pluton.curation.overlap import (
    NGRAM_SIZE,
    UNSPACED_CHARACTERS,
    iter_word_ngrams,
    split_normalized_words,
)

# Lengths of a question, in tokens.
_MIN_EMBEDDED_TOKENS = 3  # a shorter one must equal the whole message
_MIN_SPECIFIC_TOKENS = 5  # a shorter one counts only in the first user message
_MIN_FOLLOW_UP_TOKENS = 12  # a shorter follow-up in a held-out chat is generic
_LONG_TOKENS = 16

_MIN_BOILERPLATE_ROWS = 3
_MIN_NGRAM_FRACTION = 0.5  # of a question's unique n-grams, for a near duplicate
_MAX_EDITED_FRACTION = 0.2  # of each of its sentences

_SENTENCE_END = re.compile(
    r"""[\n?!;:。"“”«»`]\s*(?:[-*>]\s)?|\.(?!\d)|</?\w+>|\[/?inst\]|(?<!\w)\*\*|\*\*(?!\w)"""
)
_TOKEN = re.compile(
    rf"[{UNSPACED_CHARACTERS}]|[^\W_{UNSPACED_CHARACTERS}]+|[^\w\s,'\u2018\u2019$\\、¿¡\u200b]"
)
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d])|(?<=\w)-(?=[^\W\d]{2})")
_NUMBER_WORD = re.compile(
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|half|twice"
    r"|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|plus|minus|times"
)
# Where a shared instruction may end, with the tokens that must remain after it is removed.
_SEPARATORS = {
    re.compile(r"\n|(?<=[.?!])\s+"): _MIN_SPECIFIC_TOKENS,
    re.compile(r"\n|(?<=[.?!:])\s+"): NGRAM_SIZE,
}
_REFERS_TO_OPTIONS = re.compile(r"\b(following|these|below|statements?)\b", re.IGNORECASE)


class OverlapPrompt(NamedTuple):
    """The input of one row."""

    user_texts: Sequence[str]
    system_text: str = ""
    options_text: str = ""  # of a multiple-choice question
    document_texts: Sequence[str] = ()

    def collect_context(self) -> frozenset[str]:
        """Returns the texts that distinguish two rows with the same first user message."""
        is_opener = (
            len(self.user_texts) > 1
            and len(split_normalized_words(self.user_texts[0])) < _LONG_TOKENS
        )
        follow_ups = self.user_texts[1:] if is_opener else ()
        texts = (self.system_text, *self.document_texts, *follow_ups)
        return frozenset(" ".join(split_normalized_words(text)) for text in texts if text)


class PromptMatch(NamedTuple):
    question_index: int
    is_verbatim: bool  # False for a near duplicate


class _Text:
    """Caches forms of a text: `words` select candidates, and `tokens` confirm a match."""

    def __init__(self, text: str) -> None:
        self.text = text if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
        self.words = split_normalized_words(self.text)
        self.joined_words = f" {' '.join(self.words)} "

    @cached_property
    def sentences(self) -> list[list[str]]:
        parts = _SENTENCE_END.split(_HYPHEN.sub(" ", self.text.lower()))
        return [tokens for part in parts if (tokens := _TOKEN.findall(part))]

    @cached_property
    def tokens(self) -> list[str]:
        return list(chain.from_iterable(self.sentences))

    @cached_property
    def boundaries(self) -> set[int]:
        return set(accumulate(map(len, self.sentences), initial=0))

    @cached_property
    def expressions(self) -> str:
        """The sequences of numbers and symbols, in order, one per line."""
        groups = (group for sentence in self.sentences for group in groupby(sentence, _is_literal))
        return "".join(f"\n{' '.join(run)}" for is_literal, run in groups if is_literal) + "\n"


def _is_literal(token: str) -> bool:
    return not token.isalpha() or bool(_NUMBER_WORD.fullmatch(token))


@dataclass(frozen=True)
class _Question:
    index: int  # of its prompt
    text: _Text
    option_words: frozenset[str]  # empty unless the question is meaningless without its options

    def is_embedded_in(self, message: _Text, is_first_message: bool) -> bool:
        """`What is 2+3` is in `Quiz: what is 2+3? Be brief.`, and not in `What is 2+3+4?`."""
        if self.text.joined_words not in message.joined_words:
            return False
        tokens, count = self.text.tokens, len(self.text.tokens)
        is_generic = count < _MIN_SPECIFIC_TOKENS
        if count < _MIN_EMBEDDED_TOKENS or (is_generic and not is_first_message):
            return False
        for start, token in enumerate(message.tokens):
            if token != tokens[0] or message.tokens[start : start + count] != tokens:
                continue
            extends_number = _is_literal(token) and _is_literal(message.tokens[start - 1])
            needs_start = is_generic or (extends_number and count < _LONG_TOKENS)
            needs_end = count < NGRAM_SIZE or _is_literal(tokens[-1])
            if (start in message.boundaries or not needs_start) and (
                start + count in message.boundaries or not needs_end
            ):
                return True
        return False

    def is_edited_in(self, message: _Text) -> bool:
        """Whether `message` has the same numbers and symbols, and nearly all of each sentence."""
        if self.text.expressions not in message.expressions:
            return False
        bigrams = set(pairwise(message.tokens))
        is_shared = [False, *(bigram in bigrams for bigram in pairwise(self.text.tokens)), False]
        is_edited = [not (before or after) for before, after in pairwise(is_shared)]
        return all(
            sum(is_edited[start:end]) <= _MAX_EDITED_FRACTION * (end - start)
            for start, end in pairwise(sorted(self.text.boundaries))
        )


class PromptOverlapIndex:
    """Indexes held-out prompts. It stores per-process string hashes, so do not pickle it."""

    def __init__(self, prompt_sets: Iterable[Sequence[OverlapPrompt]]) -> None:
        """Prompts are numbered across the sets. Boilerplate is detected within each set."""
        self.boilerplate_indices: list[int] = []  # prompts with no question of their own
        self._by_words: dict[str, list[_Question]] = defaultdict(list)
        self._searched: dict[tuple[str, frozenset[str]], _Question] = {}  # without duplicates
        prompt_count = 0
        for prompts in prompt_sets:
            self._add_set(prompts, prompt_count)
            prompt_count += len(prompts)
        self._questions = list(self._searched.values())
        ngram_lists = [_hash_ngrams(question.text.words) for question in self._questions]
        counts = Counter(chain.from_iterable(ngram_lists))
        self._ngram_sizes = {_choose_ngram_size(q.text.words) for q in self._questions}
        # A message that contains a question contains its rarest n-gram.
        self._by_rarest_ngram: dict[int, list[int]] = defaultdict(list)
        self._by_unique_ngram: dict[int, int] = {}
        self._unique_counts: list[int] = []
        for position, ngrams in enumerate(ngram_lists):
            unique = [ngram for ngram in ngrams if counts[ngram] == 1]
            rarest = unique[0] if unique else min(ngrams, key=counts.__getitem__)
            self._by_rarest_ngram[rarest].append(position)
            self._unique_counts.append(len(unique))
            if len(self._questions[position].text.words) >= NGRAM_SIZE:
                self._by_unique_ngram |= dict.fromkeys(unique, position)
        self._ngrams = {*self._by_rarest_ngram, *self._by_unique_ngram}

    def _add_set(self, prompts: Sequence[OverlapPrompt], first_index: int) -> None:
        counts = Counter((text, p.options_text) for p in prompts for text in set(p.user_texts))
        max_count = max(_MIN_BOILERPLATE_ROWS - 1, len(prompts) // 2)
        selected = []
        for index, prompt in enumerate(prompts, first_index):
            texts = [t for t in prompt.user_texts if counts[t, prompt.options_text] <= max_count]
            if not (texts := _select_questions([text for text in texts if text.strip()])):
                self.boilerplate_indices.append(index)
            selected += [(index, text, prompt.options_text) for text in texts]
        texts = [text for _, text, _ in selected]
        stripped = [_strip_shared_instructions(texts, separator) for separator in _SEPARATORS]
        for (index, text, options), *stripped_texts in zip(selected, *stripped, strict=True):
            self._add_question(index, text, stripped_texts, options)

    def _add_question(self, index: int, text: str, stripped_texts: list[str], options: str) -> None:
        """Any form matches a whole message. The shortest specific one also matches within one."""
        forms = {form: _Text(form) for form in (text, *stripped_texts)}
        searched = forms[text]
        for form, min_tokens in zip(stripped_texts, _SEPARATORS.values(), strict=True):
            if form != text and len(forms[form].tokens) >= min_tokens:
                searched = forms[form]
        needs_options = len(forms[text].words) < _LONG_TOKENS and _REFERS_TO_OPTIONS.search(text)
        option_words = frozenset(_Text(options).words if needs_options else ())
        for variant in forms.values():
            question = _Question(index, variant, option_words)
            self._by_words[variant.joined_words].append(question)
        key = (" ".join(searched.text.split()), option_words)
        if searched.words:
            self._searched.setdefault(key, _Question(index, searched, option_words))

    def find_match(self, prompt: OverlapPrompt) -> PromptMatch | None:
        texts = (
            [*prompt.user_texts, prompt.system_text] if prompt.system_text else prompt.user_texts
        )
        near_match = None
        for position, text in enumerate(texts):
            for question, is_verbatim in self._find_questions(_Text(text), position == 0):
                if question.option_words:
                    words = _Text("\n".join([*texts, prompt.options_text])).words
                    missing = question.option_words.difference(words)
                    if len(missing) > _MAX_EDITED_FRACTION * len(question.option_words):
                        continue
                if is_verbatim:
                    return PromptMatch(question.index, True)
                near_match = near_match or PromptMatch(question.index, False)
        return near_match

    def _find_questions(self, message: _Text, is_first: bool) -> Iterator[tuple[_Question, bool]]:
        for question in self._by_words.get(message.joined_words, ()) if is_first else ():
            if question.text.tokens == message.tokens:
                yield question, True
        shared: set[int] = set()
        for size in self._ngram_sizes:
            shared |= self._ngrams.intersection(map(hash, iter_word_ngrams(message.words, size)))
        if not shared:
            return
        for position in sorted(p for ngram in shared for p in self._by_rarest_ngram.get(ngram, ())):
            if self._questions[position].is_embedded_in(message, is_first):
                yield self._questions[position], True
        counts = Counter(self._by_unique_ngram[n] for n in shared if n in self._by_unique_ngram)
        for position, count in sorted(counts.items()):
            is_candidate = count > _MIN_NGRAM_FRACTION * self._unique_counts[position]
            if is_candidate and self._questions[position].is_edited_in(message):
                yield self._questions[position], False


def _choose_ngram_size(words: Sequence[str]) -> int:
    """Each size in use costs a pass over every message, so there are only three."""
    return next(size for size in (NGRAM_SIZE, 3, 1) if len(words) >= size)


def _hash_ngrams(words: Sequence[str]) -> list[int]:
    return list(dict.fromkeys(map(hash, iter_word_ngrams(words, _choose_ngram_size(words)))))


def _select_questions(user_texts: list[str]) -> list[str]:
    """Returns a chat's first message that is more than a greeting, and its long follow-ups."""
    if len(user_texts) <= 1:
        return user_texts
    lengths = [len(split_normalized_words(text)) for text in user_texts]
    first = next(i for i, n in enumerate(lengths) if n >= min(max(lengths), _MIN_SPECIFIC_TOKENS))
    return [
        t for i, t in enumerate(user_texts) if i == first or lengths[i] >= _MIN_FOLLOW_UP_TOKENS
    ]


def _strip_shared_instructions(texts: list[str], separator: re.Pattern[str]) -> list[str]:
    """Removes the leading and trailing sentences that most of `texts` have."""
    sentence_lists = [[part for part in separator.split(text) if part.strip()] for text in texts]
    counts = Counter(chain.from_iterable(map(set, sentence_lists)))
    # A frequent sentence with a number may be one instance of a template.
    shared = {
        sentence
        for sentence, count in counts.items()
        if count >= max(_MIN_BOILERPLATE_ROWS, len(texts) // 2 + 1)
        and (count == len(texts) or not any(map(str.isdigit, sentence)))
    }
    stripped_texts = []
    for text, sentences in zip(texts, sentence_lists, strict=True):
        unshared_indices = [
            index for index, sentence in enumerate(sentences) if sentence not in shared
        ]
        is_stripped = unshared_indices and unshared_indices[-1] + 1 - unshared_indices[0] < len(
            sentences
        )
        stripped_texts.append(
            "\n".join(sentences[unshared_indices[0] : unshared_indices[-1] + 1])
            if is_stripped
            else text
        )
    return stripped_texts
