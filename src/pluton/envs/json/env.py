"""The `json` environment: reward 1 for one JSON value that is valid for the task's `schema`."""

import json
from functools import lru_cache
from typing import Any, Literal

import jsonschema_rs

from pluton.core.console import log_info
from pluton.core.errors import CallFailedError, UserError
from pluton.core.messages import Conversation, Message
from pluton.data.formats.conversations import parse_prompt_row
from pluton.data.formats.schema_cost import SchemaCostError
from pluton.data.formats.tool_formats import decode_json_field
from pluton.data.formats.tool_schemas import SchemaValidator, strip_null_padding
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    extend_prompt,
    get_final_text,
    get_first_field,
    parse_strict_json,
    quote_values,
    strip_code_fence,
)
from pluton.envs.hosting.workers import WorkerPool

_FORMAT_REQUEST = (
    "Reply with one JSON value that is valid for the schema, with no code fence or prose."
)
_CPU_SECONDS = 3


class JsonSettings(EnvSettings):
    env: Literal["json"] = "json"
    allow_fence: bool = False

    task_keys = ("schema", "answer", "solution")

    def open(self) -> Environment:
        return JsonEnvironment(self)


class JsonEnvironment(Environment):
    def __init__(self, settings: JsonSettings) -> None:
        super().__init__(settings)
        self._allows_fence = settings.allow_fence
        self._has_warned = False
        # Nested `anyOf`s and patterns can take exponential time.
        self._workers = WorkerPool(
            _SchemaChecker, seconds=settings.timeout, cpu_seconds=_CPU_SECONDS
        )

    def validate_task(self, task: dict[str, Any]) -> None:
        schema = _get_schema_text(task)
        try:
            validator = _get_validator(schema)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise UserError(
                f"the `schema` is invalid: {getattr(error, 'message', error)}. It must be JSON "
                "Schema, and each `$ref` must be local, as remote references are not fetched."
            ) from None
        if tool := get_first_field(task, "tool_name"):
            if tool not in [
                tool_definition["function"]["name"]
                for tool_definition in parse_prompt_row(task).tools
            ]:
                raise UserError(f"the `tool_name` {tool} is not among the task's tools.")
        elif (kind := get_first_field(task, "schema_type")) not in (None, "json"):
            raise UserError(f"`schema_type` is {kind}, but only json is supported.")
        if not self._has_warned and any(map(validator.is_valid, ({}, []))):
            self._has_warned = True
            log_info("json: some schemas accept `{}` or `[]`. Add `required` or `minItems` for RL.")

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        conversation = super().build_prompt(task)
        if get_first_field(task, "tool_name"):
            return conversation
        schema = _get_schema_text(task)
        text = "".join("".join(message.content for message in conversation.messages).split())
        listing = "" if "".join(schema.split()) in text else f"JSON Schema:\n{schema}"
        return extend_prompt(conversation, self.settings, listing, _FORMAT_REQUEST)

    def get_example_reply(self, task: dict[str, Any]) -> str:
        example = get_first_field(task, "solution", "answer")
        if example is None or isinstance(example, str):
            return super().get_example_reply(task)
        return json.dumps(example, ensure_ascii=False)

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        try:
            text = (
                _extract_tool_payload(task, reply)
                if get_first_field(task, "tool_name")
                else get_final_text(reply)
            )
        except (ValueError, RecursionError) as error:
            return Grade(0.0, f"the tool call is invalid: {error}")
        if not (text := strip_code_fence(text) if self._allows_fence else text):
            return Grade(0.0, describe_missing_answer(reply))
        try:
            violation = await self._workers.call("find_violation", _get_schema_text(task), text)
        except CallFailedError as error:
            violation = f"could not be validated: {error}"
        reason = f"{quote_values(text)} {violation or 'is valid for the schema'}"
        return Grade(float(not violation), reason)

    def close(self) -> None:
        self._workers.close()


class _SchemaChecker:
    def find_violation(self, schema: str, text: str) -> str | None:
        try:
            value = parse_strict_json(text)
        except ValueError as error:
            return f"is not one JSON value: {quote_values(str(error))}"
        # A schema that requires nothing is valid for itself.
        if value and value == json.loads(schema):
            return "is a copy of the schema"
        try:
            _get_validator(schema).validate(value)
        except SchemaCostError as error:
            return f"could not be validated: {error}"
        except jsonschema_rs.ValidationError as error:
            path = quote_values("".join(["$", *(f".{part}" for part in error.instance_path)]))
            return f"violates the schema at {path}: {quote_values(error.message)}"
        return None


def _get_schema_text(task: dict[str, Any]) -> str:
    raw_schema = get_first_field(task, "schema", "schema_str", "json_schema")
    schema = (
        decode_json_field(raw_schema, "schema")
        if isinstance(raw_schema, str)
        else strip_null_padding(raw_schema)
    )
    if not isinstance(schema, dict):
        raise UserError(
            "a json task needs a `schema` that is an object. "
            "If the column has another name, map it with `fields`."
        )
    if "schema" in schema and "name" in schema:  # as in OpenAI's `response_format`
        schema = schema["schema"]
    return json.dumps(schema, ensure_ascii=False)


@lru_cache(maxsize=1024)
def _get_validator(schema: str) -> SchemaValidator:
    return SchemaValidator(json.loads(schema))


def _extract_tool_payload(task: dict[str, Any], reply: Message) -> str:
    """Returns the JSON in a NeMo Gym tool call: all arguments, or `tool_payload_key`'s value."""
    if reply.cut_off:
        return ""
    if (names := [call.name for call in reply.tool_calls]) != [task["tool_name"]]:
        called = quote_values(*names) or "no tool"
        raise ValueError(f"called {called}; expected `{task['tool_name']}` once")
    arguments, key = reply.tool_calls[0].arguments, get_first_field(task, "tool_payload_key")
    if key and list(arguments) != [key]:
        raise ValueError(
            f"its arguments are {quote_values(*arguments) or 'empty'}; expected `{key}`"
        )
    return json.dumps(arguments[key] if key else arguments)
