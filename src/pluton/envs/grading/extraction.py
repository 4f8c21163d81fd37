"""Shared helpers of rule-based environments: task fields, prompts and answer extraction."""

import json
import math
import re
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.data.formats.conversations import parse_prompt_row
from pluton.data.io.json_values import parse_json
from pluton.envs.base import EnvSettings, quote_value
from pluton.envs.grading.answer_markers import (
    Marker,
    find_json_answers,
    find_markers,
    normalize_answer,
)
from pluton.envs.grading.lazy_regex import compile_lazily
from pluton.envs.grading.unicode_text import count_words, fold_text, split_words
from pluton.envs.math.answers import extract_boxed_answers

# Words that offer an alternative answer.
HEDGE = (
    r"\b(?:or|maybe|perhaps|possibly|oder|vielleicht|ou|peut-être|talvez|quizás?|tal vez|oppure"
    r"|forse|misschien|nebo|možná|أو|ربما)\b|或|也许|也許|または|あるいは|もしくは|또는|혹은|아니면"
)
_ALTERNATIVE_GUESS = compile_lazily(
    rf"\W*+(?:{HEDGE}|(?:(?:o|of) )?(?:[a-z]|\d++)\W*+$)",  # `o` and `of` also mean "or"
    re.IGNORECASE,
)
_REASONING_START = compile_lazily(
    r"[*\s]*+(?:(?:let(?:'s| us| me)|(?:we|I) (?:need|will|must)|to (?:find|solve|answer|determine)"
    r"|first,|step 1|hm+|lass(?:t|en)? (?:uns|sie)|denken wir|pensemos|veamos|vamos|réfléchissons"
    r"|voyons|pensiamo|vediamo|ragioniamo|laten we|pojďme|دعنا|دعونا|لنفكر)(?!\w)"
    r"|让我|讓我|我们|首先|まず|먼저|[^\n]{0,200}(?::|ましょう\.|봅시다\.)[*\r ]*+\n)",
    re.IGNORECASE,
)
_MIN_SENTENCE_WORDS = 4
_MAX_QUOTED_VALUES = 3
_LATEX_TEXT = compile_lazily(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}")
_FENCE = compile_lazily(r"```(?:\w*\n|json)?(.*)```", re.DOTALL | re.IGNORECASE)


def is_value_present(value: Any) -> bool:
    """Returns whether `value` is not null, NaN or "", which mark a missing value in tables."""
    return value is not None and value == value and value != ""


def get_first_field(task: dict[str, Any], *keys: str) -> Any:
    return next((task[key] for key in keys if is_value_present(task.get(key))), None)


def get_question_text(task: dict[str, Any]) -> str:
    """Returns the last prompt message, or "" if there is none, which `pluton score` allows."""
    try:
        return parse_prompt_row(task).messages[-1].content
    except UserError:
        return ""


def extend_prompt(
    conversation: Conversation, settings: EnvSettings, context_text: str, request: str
) -> Conversation:
    """Appends `context_text` to a prompt, and `request` unless `instruction` replaces it."""
    *messages, last = conversation.messages
    text = last.content
    if settings.instruction:
        text = text.removesuffix(f"\n\n{settings.instruction}")
    parts = (text, context_text, request if settings.instruction is None else settings.instruction)
    last = replace(last, content="\n\n".join(filter(None, parts)))
    return replace(conversation, messages=(*messages, last))


def get_final_text(reply: Message) -> str:
    """Returns the text after the reasoning, or "" if `reply` is truncated or has only reasoning."""
    text = reply.content.rpartition("</think>")[2].strip()
    return "" if reply.cut_off or text.startswith("<think>") else text


def describe_missing_answer(reply: Message) -> str:
    """Returns the reason for a reply from which no answer was extracted."""
    if reply.cut_off:
        return "the reply is truncated"
    if not (text := get_final_text(reply)):
        return "the reply has no text outside its reasoning"
    if extract_stated_answers(text) is None:
        return "the reply has an unclosed `<answer>` or `\\boxed{`"
    return "the answer is empty or too long"


def quote_values(*values: str) -> str:
    """Formats `values` for `Grade.reason`."""
    text = ", ".join(map(quote_value, values[:_MAX_QUOTED_VALUES]))
    return f"{text}, ..." if len(values) > _MAX_QUOTED_VALUES else text


def split_folded_words(text: str) -> list[str]:
    return split_words(fold_text(text))


def is_prompt_echo(text: str, prompt: str) -> bool:
    """Returns whether `text` is a substring of `prompt` that covers more than half of it."""
    reply_words, prompt_words = (" ".join(split_folded_words(part)) for part in (text, prompt))
    return len(reply_words) * 2 > len(prompt_words) and reply_words in prompt_words


def extract_stated_answers(text: str, end: str | None = "\n") -> list[str] | None:
    """Returns the distinct answers in tags, else in boxes, else after a marker or in JSON.

    The result is None if a tag or a box is unclosed. An answer after a marker such as `Answer:`
    extends to `end`, or to the end of `text` if `end` is None.
    """
    text = normalize_answer(text)
    tagged = [part.partition("</answer>") for part in text.split("<answer>")[1:]]
    boxes = extract_boxed_answers(text)
    if boxes is None or (tagged and not tagged[-1][1]):
        return None
    answers = [inner for inner, closing, _ in tagged if closing and inner.strip()]
    if not answers or (boxes and all("\\boxed" in inner for inner in answers)):
        answers = boxes
    answers = answers or _extract_marked_answers(text, end)
    answers = [value for answer in answers for value in find_json_answers(answer) or [answer]]
    return list(dict.fromkeys(filter(None, (_LATEX_TEXT.sub(r"\1", a).strip() for a in answers))))


def extract_revised_answer(text: str) -> str:
    """Returns the last answer that prose gives after an `Answer:` line, or else an empty string."""
    text = normalize_answer(text)
    markers = [marker for marker in find_markers(text) if marker.kind != "solution"]
    if not any(marker.kind == "line" for marker in markers) or markers[-1].kind == "line":
        return ""
    return _slice_answer(text[markers[-1].end :], "\n")


def is_sentence(text: str) -> bool:
    return count_words(text) >= _MIN_SENTENCE_WORDS


def _extract_marked_answers(text: str, end: str | None) -> list[str]:
    markers: list[Marker] = []
    for marker in find_markers(text):
        if markers and not text[markers[-1].end : marker.start].strip("*_ \r\n"):
            marker = markers.pop()._replace(end=marker.end)  # as in "Answer: The answer is B"
        elif markers and _starts_reasoning(text, markers[-1], marker):
            markers.pop()
        markers.append(marker)

    if not markers:
        return find_json_answers(text)

    def extract_answers(kind: str) -> list[str]:
        selected = [marker for marker in markers if marker.kind == kind]
        stops = [marker.start for marker in selected[1:]] + [len(text)]
        return [
            _slice_answer(text[marker.end : stop], end)
            for marker, stop in zip(selected, stops, strict=False)
        ]

    labeled = [answer for answer in extract_answers("line") if not answer.startswith("```json")]
    return (
        find_json_answers(text, has_markers=True) + labeled
        or extract_answers("line")
        or extract_answers("inline")
        or extract_answers("phrase")[-1:]
        or extract_answers("solution")[-1:]
    )


def _starts_reasoning(text: str, marker: Marker, following: Marker) -> bool:
    """Returns whether `marker` introduces the reasoning before `following`, not an answer."""
    body = text[marker.end : following.start]
    first_line = body.partition("\n")[0].strip("*_ \r")
    if _REASONING_START.match(body):
        return True
    if following.kind != "line" and marker.kind == "line":
        return False
    if not first_line:
        return is_sentence(body)
    # A reply in another language may answer in prose, and then add the requested `Answer:` line.
    labels = [text[m.start : m.end].lower() for m in (marker, following)]
    return "answer" not in labels[0] and "answer" in labels[1] and is_sentence(first_line)


def _slice_answer(rest: str, end: str | None) -> str:
    """Returns the answer that starts `rest`, plus any alternative guesses, which make it wrong."""
    rest = rest.replace("\r\n", "\n").lstrip("*_").strip()
    first, *others = rest.split(end) if end else [rest]
    alternatives = takewhile(_ALTERNATIVE_GUESS.match, filter(str.strip, others))
    return ", ".join([first.removesuffix(" I hope it is correct."), *alternatives])


def strip_code_fence(text: str) -> str:
    return (fenced[1] if (fenced := _FENCE.fullmatch(text)) else text).strip()


def parse_strict_json(text: str) -> Any:
    """Parses JSON like `parse_json`, but also raises ValueError for NaN and infinite numbers."""

    def parse_finite_float(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not a JSON number")
        return value

    parse_json(text)  # rejects duplicate keys, excessive depth and invalid characters
    return json.loads(text, parse_float=parse_finite_float, parse_constant=parse_finite_float)
