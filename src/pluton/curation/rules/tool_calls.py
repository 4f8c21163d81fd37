"""Validates tool calls against the chat's tool definitions and their JSON schemas."""

from collections.abc import Iterator

from pluton.core.messages import Conversation
from pluton.data.formats.tool_schemas import find_argument_error


def find_tool_call_errors(chat: Conversation) -> Iterator[tuple[str, str]]:
    """Yields a (reason, detail) pair for each invalid call."""
    functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools}
    for message in chat.messages:
        for call in message.tool_calls:
            if call.name not in functions:
                yield "unknown_tool", f"`{call.name}` is not among the chat's tools"
            elif error := find_argument_error(call, functions[call.name].get("parameters")):
                yield error[0], f"{call.name}: {error[1]}"
