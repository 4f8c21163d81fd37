"""Generates RULER's 13 tasks (Hsieh et al. 2024) at any haystack size, with our own wording."""

import random
import string
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import cycle, islice
from typing import NamedTuple

_NOISE_SENTENCES = (
    "The road is long.",
    "The lake is calm.",
    "The wind is mild.",
    "On we go.",
    "Day follows day.",
)
_HOPS = 4
_COMMON_WORDS, _COMMON_REPEATS, _RARE_REPEATS = 10, 30, 3
_FREQUENT_WORDS, _ZETA_OF_2 = 3, 1.6449


class RulerQuestion(NamedTuple):
    text: str
    answers: list[str]
    passages: list[str]


@dataclass
class RulerCorpus:
    """Holds the essays and questions that were read from `data`."""

    sentences: list[str] = field(default_factory=list)
    questions: dict[str, list[RulerQuestion]] = field(
        default_factory=lambda: {"qa_1": [], "qa_2": []}
    )
    passages: dict[str, list[str]] = field(default_factory=dict)
    sample_index: int = 0  # selects the question, so that none repeats until all are used


# Maps an RNG, the corpus and a haystack size to a prompt and its references.
PromptGenerator = Callable[[random.Random, RulerCorpus, int], tuple[str, list[str]]]


@cache
def _load_words(kind: str) -> list[str]:
    from wonderwords import RandomWord

    return RandomWord().filter(include_categories=[kind], regex="[a-z]{3,}")


def _sample_value(rng: random.Random, kind: str) -> str:
    if kind == "word":
        return f"{rng.choice(_load_words('adjective'))}-{rng.choice(_load_words('noun'))}"
    return str(
        rng.randrange(10**6, 10**7)
        if kind == "number"
        else uuid.UUID(int=rng.getrandbits(128), version=4)
    )


def _sample_distinct(
    count: int, sample: Callable[[], str], excluded: Sequence[str] = ()
) -> list[str]:
    values = dict.fromkeys(excluded)
    while len(values) < len(excluded) + count:
        values[sample()] = None
    return list(values)[len(excluded) :]


def _insert_needles(
    items: Sequence[str], depths: Sequence[float], haystack: list[str]
) -> list[str]:
    """Inserts `items` into `haystack` at the relative `depths`, preserving their order."""
    for item, depth in reversed(list(zip(items, sorted(depths), strict=True))):
        haystack.insert(int(depth * len(haystack)), item)
    return haystack


def _generate_niah(
    rng: random.Random,
    corpus: RulerCorpus,
    haystack_size: int,
    haystack: str = "essays",
    key_kind: str = "word",
    value_kind: str = "number",
    key_count: int = 1,
    value_count: int = 1,
    query_count: int = 1,
) -> tuple[str, list[str]]:
    def format_needle(name: str, secret: str) -> str:
        return f"A secret {value_kind} for {name} is {secret}."

    names = _sample_distinct(key_count, lambda: _sample_value(rng, key_kind))
    secrets = {
        name: _sample_distinct(value_count, lambda: _sample_value(rng, value_kind))
        for name in names
    }
    needles = [format_needle(name, secret) for name in names for secret in secrets[name]]
    rng.shuffle(needles)
    depths = [rng.random() for _ in needles]
    if haystack == "needles":
        distractor_keys = _sample_distinct(
            haystack_size, lambda: _sample_value(rng, key_kind), names
        )
        haystack_items = [
            format_needle(name, _sample_value(rng, value_kind)) for name in distractor_keys
        ]
    else:
        haystack_items = list(
            islice(
                cycle(corpus.sentences if haystack == "essays" else _NOISE_SENTENCES), haystack_size
            )
        )
    references = [secret for name in names[:query_count] for secret in secrets[name]]
    subject = (
        f"the secret {value_kind}{'s' * (len(references) > 1)} for {', '.join(names[:query_count])}"
    )
    verb = "are" if len(references) > 1 else "is"
    return (
        f"Secret {value_kind}s are hidden in the text below. You will be asked about them.\n\n"
        f"{' '.join(_insert_needles(needles, depths, haystack_items))}\n\n"
        f"Question: What {verb} {subject}?\nAnswer: According to the text, {subject} {verb}"
    ), references


def _generate_variable_tracking(
    rng: random.Random, corpus: RulerCorpus, haystack_size: int
) -> tuple[str, list[str]]:
    def format_assignments(names: list[str], number: int) -> list[str]:
        sources = [str(number), *(f"VAR {name}" for name in names)]
        return [f"VAR {name} = {source}." for name, source in zip(names, sources, strict=False)]

    def format_question(number: int) -> str:
        question_line = f"Question: Which variables hold {number}?"
        return f"{question_line}\nAnswer: The variables that hold {number} are"

    names = _sample_distinct(
        2 * (_HOPS + 1), lambda: "".join(rng.choices(string.ascii_uppercase, k=5))
    )
    example_names, names = names[: _HOPS + 1], names[_HOPS + 1 :]
    example_value, target_value = rng.sample(range(10**4, 10**5), 2)
    depths = [rng.random() for _ in names]
    text = _insert_needles(
        format_assignments(names, target_value),
        depths,
        list(islice(cycle(_NOISE_SENTENCES), haystack_size)),
    )
    return (
        "Follow the assignments of variables in each text.\n\n"
        f"{' '.join(format_assignments(example_names, example_value))}\n"
        f"{format_question(example_value)} {' '.join(example_names)}\n\n"
        f"{' '.join(text)}\n{format_question(target_value)}"
    ), names


def _generate_common_words(
    rng: random.Random, corpus: RulerCorpus, haystack_size: int
) -> tuple[str, list[str]]:
    nouns = _load_words("noun")
    # The longest lists need more words than there are nouns.
    sample_word = (
        partial(rng.choice, nouns)
        if haystack_size < len(nouns) // 2
        else partial(_sample_value, rng, "word")
    )
    sampled_words = _sample_distinct(_COMMON_WORDS + haystack_size, sample_word)
    common = sampled_words[:_COMMON_WORDS]
    words = common * _COMMON_REPEATS + sampled_words[_COMMON_WORDS:] * _RARE_REPEATS
    rng.shuffle(words)
    listing = " ".join(f"{number}. {word}" for number, word in enumerate(words, 1))
    return (
        f"In this numbered list, some words come far more often than others.\n\n{listing}\n\n"
        f"Question: Which {_COMMON_WORDS} words are the most common?\n"
        f"Answer: The {_COMMON_WORDS} most common words are"
    ), common


def _generate_frequent_words(
    rng: random.Random, corpus: RulerCorpus, haystack_size: int
) -> tuple[str, list[str]]:
    total = haystack_size + 60  # enough for the first ranks to differ
    coded_words = _sample_distinct(
        int(total**0.5), lambda: "".join(rng.choices(string.ascii_lowercase, k=6))
    )
    ranked = ["...", *coded_words]  # the most frequent is noise
    words = [
        w for rank, w in enumerate(ranked, 1) for _ in range(int(total / rank**2 / _ZETA_OF_2))
    ]
    rng.shuffle(words)
    return (
        f"Count how often each coded word comes in this text. The dots do not count.\n\n"
        f"{' '.join(words)}\n\nQuestion: Which {_FREQUENT_WORDS} coded words are the most frequent?"
        f"\nAnswer: The {_FREQUENT_WORDS} most frequent coded words are"
    ), coded_words[:_FREQUENT_WORDS]


def _generate_qa(
    task: str, rng: random.Random, corpus: RulerCorpus, haystack_size: int
) -> tuple[str, list[str]]:
    question = corpus.questions[task][corpus.sample_index % len(corpus.questions[task])]
    others = [passage for passage in corpus.passages[task] if passage not in question.passages]
    rng.shuffle(others)
    passages = question.passages + list(islice(cycle(others or _NOISE_SENTENCES), haystack_size))
    rng.shuffle(passages)
    listing = "\n\n".join(f"Document {number}:\n{text}" for number, text in enumerate(passages, 1))
    return (
        f"Answer the question from these documents, with no other words.\n\n{listing}\n\n"
        f"Question: {question.text}\nAnswer:"
    ), question.answers


class RulerTask(NamedTuple):
    generate_prompt: PromptGenerator
    max_new_tokens: int = 128
    required_data: str = ""  # "essays", or the task's name if it needs questions


RULER_TASKS = {
    "niah_single_1": RulerTask(partial(_generate_niah, haystack="noise")),
    "niah_single_2": RulerTask(_generate_niah, required_data="essays"),
    "niah_single_3": RulerTask(partial(_generate_niah, value_kind="uuid"), required_data="essays"),
    "niah_multikey_1": RulerTask(partial(_generate_niah, key_count=4), required_data="essays"),
    "niah_multikey_2": RulerTask(partial(_generate_niah, haystack="needles")),
    "niah_multikey_3": RulerTask(
        partial(_generate_niah, haystack="needles", key_kind="uuid", value_kind="uuid")
    ),
    "niah_multivalue": RulerTask(partial(_generate_niah, value_count=4), required_data="essays"),
    "niah_multiquery": RulerTask(
        partial(_generate_niah, key_count=4, query_count=4), required_data="essays"
    ),
    "vt": RulerTask(_generate_variable_tracking, 30),
    "cwe": RulerTask(_generate_common_words, 120),
    "fwe": RulerTask(_generate_frequent_words, 50),
    "qa_1": RulerTask(partial(_generate_qa, "qa_1"), 32, "qa_1"),
    "qa_2": RulerTask(partial(_generate_qa, "qa_2"), 32, "qa_2"),
}
