"""The `instructions` environment: whether a reply follows the task's verifiable instructions."""

import inspect
import unicodedata
from functools import cache
from typing import Any, Literal, NamedTuple

import msgspec

from pluton.core.errors import UserError, error_context, format_suggestion
from pluton.core.messages import Message
from pluton.data.formats.tool_formats import decode_json_field
from pluton.data.language import KNOWN_LANGUAGES
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    get_final_text,
    get_first_field,
    get_question_text,
    is_prompt_echo,
    is_value_present,
    quote_values,
)
from pluton.envs.instructions.checks import INSTRUCTION_CHECKERS, CountResult


class InstructionCheck(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    def evaluate(self, text: str) -> bool | CountResult:
        return INSTRUCTION_CHECKERS[self.kind](text, **self.arguments)

    def describe_failure(self, result: bool | CountResult) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        expected = f" with {quote_values(arguments)}" if arguments else ""
        counted = f" (counted {result.count})" if isinstance(result, CountResult) else ""
        return f"`{self.kind}`{expected}{counted}"


class InstructionsSettings(EnvSettings):
    env: Literal["instructions"] = "instructions"
    loose: bool = False
    credit: Literal["all", "share"] = "all"

    task_keys = ("instruction_id_list", "kwargs", "solution")

    def open(self) -> Environment:
        return InstructionsEnvironment(self)


class InstructionsEnvironment(Environment):
    def __init__(self, settings: InstructionsSettings) -> None:
        super().__init__(settings)
        self._settings = settings

    def validate_task(self, task: dict[str, Any]) -> None:
        _parse_checks(task)

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        text = unicodedata.normalize("NFC", get_final_text(reply))
        if not text:
            return Grade(0.0, describe_missing_answer(reply))
        if not any(map(str.isalnum, text)):  # it would satisfy every prohibition
            return Grade(0.0, "the reply has no letter or digit")
        if is_prompt_echo(text, get_question_text(task)):
            return Grade(0.0, "the reply is a copy of the prompt")
        variants = _build_loose_variants(text) - {text} if self._settings.loose else set()
        variants = {variant for variant in variants if any(map(str.isalnum, variant))}
        checks = _parse_checks(task)
        failures = [
            check.describe_failure(result)
            for check in checks
            if not (result := check.evaluate(text)) and not any(map(check.evaluate, variants))
        ]
        followed_count = len(checks) - len(failures)
        reason = f"followed {followed_count} of {len(checks)} instructions"
        reason += f"; failed {', '.join(failures)}" if failures else ""
        is_fractional = self._settings.credit == "share"
        return Grade(followed_count / len(checks) if is_fractional else float(not failures), reason)


def _build_loose_variants(text: str) -> set[str]:
    """Returns IFEval's loose variants: with and without first line, last line and asterisks."""
    lines = text.split("\n")
    line_ranges = ["\n".join(lines[start:stop]) for start in (0, 1) for stop in (None, -1)]
    return {
        variant.strip()
        for line_range in line_ranges
        for variant in (line_range, line_range.replace("*", ""))
    }


def _parse_checks(task: dict[str, Any]) -> list[InstructionCheck]:
    kinds = decode_json_field(get_first_field(task, "instruction_id_list"), "instruction_id_list")
    if not kinds or not isinstance(kinds, list):
        raise UserError(
            "the task needs an `instruction_id_list` with at least one id. "
            "If the column has another name, map it with `fields`."
        )
    arguments = decode_json_field(get_first_field(task, "kwargs"), "kwargs") or [None] * len(kinds)
    if not isinstance(arguments, list) or len(arguments) != len(kinds):
        raise UserError(f"`kwargs` must be a list of {len(kinds)} items, one per instruction.")
    return [_parse_check(str(kind), kwargs) for kind, kwargs in zip(kinds, arguments, strict=True)]


def _parse_check(kind: str, arguments: Any) -> InstructionCheck:
    if kind not in INSTRUCTION_CHECKERS:
        raise UserError(
            f"the instruction `{kind}` is unknown. {format_suggestion(kind, INSTRUCTION_CHECKERS)}"
        )
    with error_context(f"the `kwargs` of `{kind}`"):
        arguments = decode_json_field(arguments, "kwargs") or {}
        if isinstance(arguments, dict):
            arguments = {key: value for key, value in arguments.items() if is_value_present(value)}
        try:
            typed_arguments = msgspec.structs.asdict(
                msgspec.convert(arguments, _build_arguments_type(kind), strict=False)
            )
        except msgspec.ValidationError as error:
            raise UserError(f"{error}.") from None
        if (code := typed_arguments.get("language", "en")) not in KNOWN_LANGUAGES:
            raise UserError(f"`{code}` is not a language code such as `fr`.")
        if typed_arguments.get("nth_paragraph", 0) > typed_arguments.get("num_paragraphs", 0):
            raise UserError(
                f"`nth_paragraph` ({typed_arguments['nth_paragraph']}) exceeds `num_paragraphs` "
                f"({typed_arguments['num_paragraphs']})."
            )
    return InstructionCheck(kind, typed_arguments)


@cache
def _build_arguments_type(kind: str) -> type[msgspec.Struct]:
    _, *parameters = inspect.signature(INSTRUCTION_CHECKERS[kind]).parameters.values()
    fields = [(parameter.name, parameter.annotation) for parameter in parameters]
    return msgspec.defstruct("Arguments", fields, forbid_unknown_fields=True)
