"""Parses ratings from a judge's JSON reply, and refines them with log-probs if available."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pluton.judge.rubric import (
    BOOLEAN_SCALE,
    SCALES,
    Ratings,
    Scales,
    UnscoredError,
    compute_expected_rating,
)

# A token of the reply, and the top log-probs at its position.
TokenLogprobs = tuple[str, Sequence[tuple[str, float]]]

_FLAT_OBJECT = re.compile(r'\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+\}')
_MAX_SEARCHED_CHARACTERS = 2**14  # at the end of the reply
_BOOLEAN_ALIASES = {"yes": "true", "no": "false", "1": "true", "0": "false"}


def build_ratings_schema(scales: Scales) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {
            name: {"type": "boolean"}
            if scale == BOOLEAN_SCALE
            else {"type": "integer", "enum": list(scale.values())}
            for name, scale in scales.items()
        },
        "required": list(scales),
        "additionalProperties": False,
    }


def parse_ratings(
    reply: str, tokens: Sequence[TokenLogprobs] = (), scales: Scales = SCALES
) -> Ratings:
    """Raises UnscoredError for a missing or off-scale rating. It never clamps or defaults one."""
    text = "" if reply.count("<think>") > reply.count("</think>") else reply
    answers = _find_last_object(text.rpartition("</think>")[2][-_MAX_SEARCHED_CHARACTERS:], scales)
    if answers is None:
        raise UnscoredError(f"the reply lacks the ratings: {reply[:200]!r}")
    words = {name: _normalize_answer(answers[name]) for name in scales}
    words |= {n: _BOOLEAN_ALIASES.get(w, w) for n, w in words.items() if scales[n] == BOOLEAN_SCALE}
    for name, word in words.items():
        if word not in scales[name]:
            raise UnscoredError(f"the reply gives `{name}` as {answers[name]!r:.40}, off its scale")
    token_text, starts = "".join(t for t, _ in tokens), [0, *accumulate(len(t) for t, _ in tokens)]
    ratings = {}
    for name, word in words.items():
        ratings[name] = float(scales[name][word])
        if matches := list(re.finditer(rf'(?i)"{name}"\s*:\s*"?(?={word})', token_text)):
            index = bisect_right(starts, matches[-1].end()) - 1
            rating_logprobs = _collect_rating_logprobs(
                scales[name], token_text[starts[index] : matches[-1].end()], tokens[index][1]
            )
            if any(value == ratings[name] for value, _ in rating_logprobs):
                ratings[name] = compute_expected_rating(rating_logprobs)
    return ratings


def _find_last_object(text: str, scales: Scales) -> dict[str, Any] | None:
    for candidate in reversed(_FLAT_OBJECT.findall(text)):
        try:
            answers = {key.lower(): value for key, value in json.loads(candidate).items()}
        except ValueError, RecursionError:
            continue
        if answers.keys() >= scales.keys():
            return answers
    return None


def _normalize_answer(answer: Any) -> str:
    return str(answer).strip().lower().removesuffix(".0")


def _collect_rating_logprobs(
    scale: dict[str, float], prefix: str, top_logprobs: Sequence[tuple[str, float]]
) -> list[tuple[float, float]]:
    """`prefix` is the text before the answer within its token, such as a space."""
    words = [
        (_normalize_answer(text.removeprefix(prefix).strip(' ",}\n')), logprob)
        for text, logprob in top_logprobs
    ]
    return [(scale[word], logprob) for word, logprob in words if word in scale]
