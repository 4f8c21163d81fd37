"""Parses tool definitions and tool calls in their common formats."""

from typing import Any

from pluton.core.errors import UserError
from pluton.core.messages import ToolCall
from pluton.data.io.json_values import parse_json

EXPORT_HINT = 'Export a table of chats with to_json(orient="records", lines=True).'

_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_ENVELOPE_KEYS = {"name", "id", "call_id", "type", "index", "status", *_ARGUMENT_KEYS}


def decode_json_field(value: Any, name: str) -> Any:
    """Parses `value` if it is a string: table exports and OpenAI's API nest JSON as strings."""
    try:
        return parse_json(value) if isinstance(value, str) and value.strip() else value
    except ValueError as error:
        hint = f" {EXPORT_HINT}" if value.lstrip().startswith(("[{'", "{'")) else ""
        raise UserError(f"`{name}` is not valid JSON: {error}.{hint}") from None


def parse_object_list(value: Any, name: str) -> list[dict[str, Any]]:
    items = decode_json_field(value, name) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f"`{name}` must be a list of objects.")
    return items


def _get_function_object(container: Any, description: str) -> dict[str, Any]:
    function = container.get("function", container) if isinstance(container, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{description} has no function `name`.")
    return function


def normalize_tool_definition(raw_value: dict[str, Any]) -> dict[str, Any]:
    function = _get_function_object(raw_value, "a tool")
    if function is not raw_value:
        return raw_value
    names = {"input_schema": "parameters"}
    function = {names.get(key, key): value for key, value in raw_value.items() if key != "type"}
    return {"type": "function", "function": function}


def parse_tool_call_object(raw_value: Any) -> ToolCall:
    raw_value = decode_json_field(raw_value, "tool call")
    function = _get_function_object(raw_value, "a tool call")
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    if key is None and (unknown_keys := set(function) - _ENVELOPE_KEYS):
        raise UserError(
            f"the call to {function['name']} has `{min(unknown_keys)}` and no `arguments`."
        )
    arguments = decode_json_field(function[key], "arguments") or {} if key else {}
    if not isinstance(arguments, dict):
        raise UserError(f"the `arguments` of the call to {function['name']} must be an object.")
    identifier = raw_value.get("id")
    return ToolCall(function["name"], arguments, None if identifier is None else str(identifier))
