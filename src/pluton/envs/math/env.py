"""The `math` environment: reward 1 for a final answer that equals `answer`, else 0."""

import re
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import field_serializer

from pluton.core.errors import CallFailedError
from pluton.core.messages import Conversation, Message
from pluton.envs.base import Environment, EnvSettings, Grade, quote_value
from pluton.envs.grading.extraction import get_question_text
from pluton.envs.hosting.workers import WorkerPool, get_core_count
from pluton.envs.math.answers import AnswerFormat, extract_answers, extract_gold_answer
from pluton.envs.math.checker import CPU_SECONDS, SymbolicChecker
from pluton.envs.math.gold import validate_gold_answer
from pluton.envs.math.plain import (
    AMBIGUOUS_NUMBER,
    Answer,
    add_unscaled_candidate,
    compare_without_algebra,
    parse_answer,
    remove_assignment,
)

_MAX_CHECKERS = 8  # each holds its own copy of sympy
_FORMAT_REQUEST = r"Put the final answer in \boxed{}."
# A blank such as `\boxed{?}`, a `####` heading or a trailing `Answer:` cue is not a request.
_EXISTING_REQUEST = re.compile(
    r"\\boxed(?!\s*\{\s*(?:\\(?!text)|[?\d]))|<answer>|[\"'`“]####|(?:after|with) ####|#### ?[<\[{]"
    r"|[\"'`“](?:final )?answer:|answer: ?[<\[{]|answer: \$answer",
    re.IGNORECASE,
)
_DECIMAL_COMMA_LANGUAGES = {"de", "es", "fr", "pt", "cs", "it", "nl"}


class MathSettings(EnvSettings):
    env: Literal["math"] = "math"
    answer_format: Literal["any", "marked", "boxed"] = "any"  # if unset, `marked` in training

    task_keys = ("answer", "solution")

    def get_answer_format(self) -> AnswerFormat:
        """The field's default stays `any`, as stage fingerprints skip a value that equals it."""
        is_default = "answer_format" not in self.model_fields_set
        return "marked" if is_default and self.is_trained else self.answer_format

    def get_previous_defaults(self) -> dict[str, Any]:
        return {"answer_format": "any"}

    @field_serializer("answer_format")
    def _serialize_answer_format(self, _: str) -> str:
        return self.get_answer_format()

    def open(self) -> Environment:
        return MathEnvironment(self)


class MathEnvironment(Environment):
    def __init__(self, settings: MathSettings) -> None:
        super().__init__(settings)
        self._answer_format = settings.get_answer_format()
        count = min(get_core_count(), _MAX_CHECKERS)
        self._checkers = WorkerPool(SymbolicChecker, count, settings.timeout, CPU_SECONDS)

    def validate_task(self, task: dict[str, Any]) -> None:
        validate_gold_answer(task.get("answer"))

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        conversation = super().build_prompt(task)
        if self._answer_format != "marked" or self.settings.instruction == "":
            return conversation
        if any(_EXISTING_REQUEST.search(message.content) for message in conversation.messages):
            return conversation
        *messages, last = conversation.messages
        last = replace(last, content=f"{last.content}\n\n{_FORMAT_REQUEST}")
        return replace(conversation, messages=(*messages, last))

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        gold_text = extract_gold_answer(task["answer"])
        gold, expected = parse_answer(gold_text, gold_text), f"expected {quote_value(gold_text)}"
        # A truncated reply's last line is incomplete, so only a box counts.
        answer_format = "boxed" if reply.cut_off else self._answer_format
        try:
            texts = extract_answers(reply.content, bool(gold.numbers), answer_format)
        except ValueError as error:
            return Grade(0.0, f"{error}{' in a truncated reply' * reply.cut_off}; {expected}")

        parse = partial(_parse_reply_answer, gold, task, reply)

        # Several answers are correct if each equals the gold answer, or if together they list it.
        for text in texts:
            is_equal, error_message = await self._compare(gold, parse(text))
            if not is_equal:
                break
        joined_text = ", ".join(texts)
        if not is_equal and len(texts) > 1 and (not gold.numbers or gold.may_be_formula):
            is_equal, error_message = await self._compare(gold, parse(joined_text))
        reason = f"extracted {quote_value(joined_text)}; {expected}"
        return Grade(float(is_equal), f"{reason}; {error_message}" if error_message else reason)

    async def _compare(self, gold: Answer, answer: Answer) -> tuple[bool, str]:
        """Returns whether they are equal, and the error if the answer could not be evaluated."""
        if (is_equal := compare_without_algebra(gold, answer)) is not None:
            return is_equal, ""
        try:
            return await self._checkers.call("compare", gold.get_formulas(), answer.get_formulas())
        except CallFailedError as error:  # an answer that cannot be evaluated is wrong
            return False, f"the comparison failed: {error}"

    def close(self) -> None:
        self._checkers.close()


def _parse_reply_answer(gold: Answer, task: dict[str, Any], reply: Message, text: str) -> Answer:
    """Reads the question only for an answer with words or an ambiguous separator."""
    answer = parse_answer(text := remove_assignment(text) if gold.numbers else text)
    is_ambiguous = bool(AMBIGUOUS_NUMBER.search(answer.text))
    if not is_ambiguous and not re.search(r"[^\W\d]$|text", answer.value):
        return answer
    question = get_question_text(task)
    has_decimal_comma = is_ambiguous and _uses_decimal_comma(f"{question} {reply.content[-2000:]}")
    answer = parse_answer(text, f"{question}\n{gold.text}", has_decimal_comma)
    return add_unscaled_candidate(answer, question)


def _uses_decimal_comma(text: str) -> bool:
    import pycld2

    letters = " ".join(re.findall(r"[^\W\d_]+", text))  # CLD2 rejects control characters
    return pycld2.detect(letters, bestEffort=True)[2][0][1] in _DECIMAL_COMMA_LANGUAGES
