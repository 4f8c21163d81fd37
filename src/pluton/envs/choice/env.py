"""The `choice` environment: reward 1 for the correct multiple-choice option, else 0."""

import re
from string import ascii_uppercase
from typing import Any, Literal

from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.data.formats.conversations import parse_prompt_row
from pluton.data.formats.tool_formats import decode_json_field
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.choice.answers import OptionMatcher
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    extend_prompt,
    get_final_text,
    get_first_field,
    get_question_text,
    is_value_present,
    quote_values,
)
from pluton.envs.math.answers import extract_gold_answer

_FORMAT_REQUEST = "End your reply with `Answer: ` and the label of the one right option."
_OPTION_LINE = re.compile(r"^\(?([A-Z])[.):] +(\S.*)", re.MULTILINE)


class ChoiceSettings(EnvSettings):
    env: Literal["choice"] = "choice"
    answer_is: Literal["auto", "label", "text", "index", "position"] = "auto"

    task_keys = ("answer", "options", "solution")

    def open(self) -> Environment:
        return ChoiceEnvironment(self)


class ChoiceEnvironment(Environment):
    def __init__(self, settings: ChoiceSettings) -> None:
        super().__init__(settings)
        self._answer_is = settings.answer_is

    def validate_task(self, task: dict[str, Any]) -> None:
        self._get_correct_label(task)

    def _get_correct_label(self, task: dict[str, Any]) -> str:
        options, has_labels = _parse_options(task)
        answer = get_first_field(task, "answer", "expected_answer", "answerKey")
        if type(answer) not in (str, int, float):
            raise UserError(
                f"a choice task needs one `answer`, and has {answer!r}. "
                "If the column has another name, map it with `fields`."
            )
        label_by_kind = _interpret_answer(str(answer), options)
        if not any(label_by_kind.values()):
            label_by_kind = _interpret_answer(extract_gold_answer(answer), options)
        kinds: tuple[str, ...] = ("label", "text", "index")
        if self._answer_is != "auto":
            kinds = (self._answer_is,)
        elif has_labels and label_by_kind["label"]:
            kinds = ("label",)
        elif not isinstance(answer, str):
            kinds = ("index",)
        matching_labels = {label for kind in kinds if (label := label_by_kind[kind])}
        if len(matching_labels) != 1:
            problem = (
                f"could be {' or '.join(sorted(matching_labels))}"
                if matching_labels
                else "is none of the options"
            )
            raise UserError(
                f"the `answer` {answer!r} {problem}. Set `answer_is` to `label`, `text`, "
                "`index` (from 0) or `position` (from 1)."
            )
        return matching_labels.pop()

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        task = _flatten_question(task)
        options, _ = _parse_options(task)
        text = " ".join(" ".join(m.content for m in parse_prompt_row(task).messages).split())
        is_listed = all(
            re.search(rf"\b{re.escape(label)}\W{{1,4}}{re.escape(' '.join(option.split()))}", text)
            for label, option in options.items()
        )
        listing = "" if is_listed else "\n".join(f"{k}. {v}" for k, v in options.items())
        has_format_request = "\\boxed" in text or "Answer: " in text
        return extend_prompt(
            super().build_prompt(task),
            self.settings,
            listing,
            "" if has_format_request else _FORMAT_REQUEST,
        )

    def get_example_reply(self, task: dict[str, Any]) -> str:
        return (
            f"{get_first_field(task, 'solution') or ''}\nAnswer: {self._get_correct_label(task)}"
        ).lstrip()

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        (options, _), text = _parse_options(task), get_final_text(reply)
        expected = self._get_correct_label(task)
        matcher = OptionMatcher(options, get_question_text(_flatten_question(task)))
        selections = matcher.extract_selections(text) if text else []
        labels = sorted({label or "" for _, label in selections})
        if not selections:
            result = describe_missing_answer(reply)
        elif "" in labels:
            unmatched = next(answer for answer, label in selections if not label)
            result = f"extracted {quote_values(unmatched)}, which selects no single option"
        else:
            result = f"extracted {quote_values(*labels)}"
        # Some questions list the same text twice.
        is_correct = len(labels) == 1 and options.get(labels[0]) == options[expected]
        return Grade(float(is_correct), f"{result}; expected `{expected}`")


def _flatten_question(task: dict[str, Any]) -> dict[str, Any]:
    """Flattens the original ARC and OpenBookQA format, which nests the options in `question`."""
    question = task.get("question")
    if isinstance(question, str) and re.match(r'\s*\{\s*"(?:stem|choices)"', question):
        question = decode_json_field(question, "question")
    if isinstance(question, dict) and "stem" in question:
        choices = question.get("choices") or task.get("choices")
        return task | {"question": question["stem"], "choices": choices}
    return task


def _parse_options(task: dict[str, Any]) -> tuple[dict[str, str], bool]:
    """Returns the option texts by label, and whether the row itself defines the labels."""
    task = _flatten_question(task)
    raw_options = decode_json_field(get_first_field(task, "options", "choices"), "options")
    pairs: list[Any] = []
    has_labels = True
    if raw_options is None:
        columns = [(label, task.get(label)) for label in ascii_uppercase]
        pairs = [pair for pair in columns if is_value_present(pair[1])]
        pairs = pairs or _find_options_in_prompt(parse_prompt_row(task).messages[-1].content)
    elif isinstance(raw_options, dict):
        labels, texts = raw_options.get("label"), raw_options.get("text")
        is_columnar = isinstance(labels, list) and isinstance(texts, list)
        pairs = list(zip(labels, texts, strict=False) if is_columnar else raw_options.items())  # type: ignore[arg-type]
    elif isinstance(raw_options, list) and all(isinstance(item, dict) for item in raw_options):
        for item in raw_options:
            pairs += [(item["label"], item.get("text"))] if "label" in item else item.items()
    elif isinstance(raw_options, list) and len(raw_options) <= len(ascii_uppercase):
        pairs, has_labels = list(zip(ascii_uppercase, raw_options, strict=False)), False
        if all(re.match(rf"\(?{label}[.):] ", str(text)) for label, text in pairs):
            pairs, has_labels = [(label, text.partition(" ")[2]) for label, text in pairs], True
    pairs = [pair for pair in pairs if is_value_present(pair[1])]
    letters = "".join(sorted(str(label) for label, _ in pairs))
    if (raw_options is None or not has_labels) and not ascii_uppercase.startswith(letters):
        raise UserError(
            "one of the `options` is empty. Note that pandas reads the string `None` as missing."
        )
    options = {str(label).strip(" ().:"): str(text).strip() for label, text in pairs}
    are_scalars = all(isinstance(text, str | int | float) for _, text in pairs)
    if not are_scalars or not 2 <= len(options) == len(pairs) or not all(map(str.isalnum, options)):
        raise UserError(
            "a choice task needs two or more `options`: a list of up to 26 strings, or a mapping "
            "from distinct alphanumeric labels to strings. If the column has another name, map it "
            "with `fields`."
        )
    return options, has_labels


def _find_options_in_prompt(prompt: str) -> list[tuple[str, str]]:
    """Returns the last option list in `prompt`, skipping few-shot examples, `I.` and `Q:`."""
    options: list[tuple[str, str]] = []
    for label, text in _OPTION_LINE.findall(prompt):
        if label == "A":
            options = []
        if label == ascii_uppercase[len(options) : len(options) + 1]:
            options.append((label, text))
    return options


def _interpret_answer(answer: str, options: dict[str, str]) -> dict[str, str | None]:
    """Returns the label that `answer` denotes under each value of `answer_is`."""
    answer, labels = answer.strip(), list(options)
    stripped_answer = answer.removesuffix(".0").strip("().").casefold()
    return {
        "label": next((label for label in labels if label.casefold() == stripped_answer), None),
        "text": next((label for label in labels if options[label] == answer), None),
        "index": {str(n): label for n, label in enumerate(labels)}.get(stripped_answer),
        "position": {str(n): label for n, label in enumerate(labels, 1)}.get(stripped_answer),
    }
