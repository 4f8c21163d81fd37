"""Converts a row of any supported format to a conversation."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from pluton.core.errors import UserError, error_context, format_suggestion
from pluton.core.messages import Conversation, Message
from pluton.core.settings import make_key_error
from pluton.data.formats.loss_masks import validate_row_mask_keys
from pluton.data.formats.tool_formats import (
    EXPORT_HINT,
    decode_json_field,
    normalize_tool_definition,
    parse_object_list,
)
from pluton.data.formats.turns import (
    REASONING_KEYS,
    extract_content_text,
    parse_message_list,
    parse_transcript_turns,
)
from pluton.data.io.records import FileRow
from pluton.data.io.rows import UnknownRowFormatError, format_row_keys

# In each list, the first key that a row has is the one that is read.
_TURN_KEYS = ("messages", "conversations", "conversation", "traj", "history")
_QUESTION_KEYS = ("prompt", "question", "problem")
_PROMPT_KEYS = ("instruction", *_QUESTION_KEYS, "query", "input")
_COMPLETION_KEYS = ("chosen", "completion", "response", "output")
_REPLY_KEYS: tuple[str, ...] = (*_COMPLETION_KEYS, "solution", "answer", "answers")
_SYSTEM_KEYS, _TOOL_KEYS = ("system", "system_prompt", "instructions"), ("tools", "functions")
# Far over any context length. A tokenizer aborts the process if it runs out of memory.
MAX_CHAT_CHARACTERS = 8_000_000
_MIN_QUOTE_CHARACTERS = 16  # a shorter input may occur in a prompt by chance
_REQUEST_KEY = "responses_create_params"
_CONTEXT_KEYS = ("system", "tools", "documents")

CHAT_KEYS = (
    *("messages", "history", *_PROMPT_KEYS, "context", *_REPLY_KEYS, "reasoning", *_CONTEXT_KEYS),
    *("rejected", "label"),
)
TASK_KEYS = (*_QUESTION_KEYS, "messages", "instruction", "input", *_CONTEXT_KEYS, "response")
_KNOWN_KEYS = {
    *CHAT_KEYS,
    *_TURN_KEYS,
    *_SYSTEM_KEYS,
    *_TOOL_KEYS,
    *REASONING_KEYS,
    _REQUEST_KEY,
    "finish_reason",
}
_ALIASES = {"preferred_output": "chosen", "kto_tag": "label"}  # OpenAI's, LLaMA-Factory's
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')
_PYTHON_TURNS = re.compile(r"\s*\[\{'(?:role|from|content)': ")


def validate_field_names(fields: dict[str, str], known_names: tuple[str, ...]) -> dict[str, str]:
    for name in fields:
        if name not in known_names:
            raise make_key_error(
                name, f"`{name}` is never read. {format_suggestion(name, known_names)}"
            )
    return fields


@lru_cache(maxsize=256)
def _resolve_row_keys(keys: tuple[str, ...], fields: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Maps each known name to the row's key. `fields` hides its source keys and alternatives."""
    key_by_name = {key.strip().lower(): key for key in keys} | {key: key for key in keys}
    key_by_name = {
        name: key_by_name[alias] for alias, name in _ALIASES.items() if alias in key_by_name
    } | key_by_name
    mapped = dict(fields)
    hidden = {source_key.lower() for source_key in mapped.values()} - set(mapped)
    for alternatives in (
        (*_TURN_KEYS[:-1], "instruction", *_QUESTION_KEYS, "query", _REQUEST_KEY),
        _REPLY_KEYS,
    ):
        if set(alternatives) & set(mapped):
            hidden |= set(alternatives) - set(mapped)
    return {name: key for name, key in key_by_name.items() if name in _KNOWN_KEYS - hidden}


class RowReader:
    """Parses one row, and tracks which of its keys were consumed."""

    def __init__(self, row: dict[str, Any], fields: Mapping[str, str] | None = None) -> None:
        self._row, self.fields = row, fields or {}
        self._keys = _resolve_row_keys(tuple(row), tuple(self.fields.items()))
        self._used_keys: set[str] = set()
        self.file_row = row if type(row) is FileRow else None
        if self.file_row and self.file_row.original_cells:
            self._row = row | self.file_row.original_cells

    def get_unused_fields(self) -> dict[str, Any]:
        if len(self._used_keys) == len(self._row):
            return {}
        consumed_keys = self._used_keys | {
            path for name, path in self.fields.items() if name in self._used_keys
        }
        return {
            k: value
            for k, value in self._row.items()
            if k not in consumed_keys and value is not None
        }

    def peek_field(self, name: str) -> Any:
        return self._row[self._keys[name]] if name in self._keys else None

    def _consume_field(self, *names: str) -> tuple[str, Any]:
        """Returns the first (name, value) present. An empty cell, a table's null, is a fallback."""
        empty: tuple[str, Any] = ("", None)
        for name in names:
            if name in self._keys and (value := self._row[self._keys[name]]) is not None:
                if isinstance(value, float) and math.isnan(value):  # pandas' null
                    continue
                self._used_keys.add(self._keys[name])
                if value != "":
                    return name, value
                empty = empty if empty[0] else (name, value)
        return empty

    def has_key(self, name: str) -> bool:
        return name in self._keys

    @property
    def has_reward(self) -> bool:
        return "reward" in self._row

    def read_chat(self) -> Conversation:
        """Returns the chat with its replies. For a preference pair, it uses the chosen reply."""
        if not _KNOWN_KEYS.issuperset(self._row):
            validate_row_mask_keys(self._row, self.fields.values())
        messages = self._read_turns()
        if (
            messages
            and len(self._keys) == 1
            and self._keys.keys().isdisjoint((_REQUEST_KEY, "input"))
        ):
            return Conversation(tuple(messages))  # there is nothing else to look for
        if has_turns := bool(messages):
            is_mapped = bool(set(_REPLY_KEYS) & set(self.fields))
            if is_mapped and messages[-1].role == "assistant":
                messages.pop()
            needs_reply = not messages or messages[-1].role != "assistant"
            name, reply = self._consume_field(
                *(_REPLY_KEYS if is_mapped else _COMPLETION_KEYS) * needs_reply
            )
        else:
            messages = self._build_prompt_messages(*self._consume_field(*_PROMPT_KEYS))
            name, reply = self._consume_field(*_COMPLETION_KEYS)
            name, reply = (name, reply) if name else self._consume_field(*_REPLY_KEYS)
        messages = self._append_reply(messages, name, reply) if name else messages
        if not messages or not (has_turns or name or messages[-1].role == "assistant"):
            raise _create_missing_key_error(
                "`messages`, nor a `prompt` with a `response`", self._row
            )
        if self.peek_field("finish_reason") == "length" and messages[-1].role == "assistant":
            messages[-1] = replace(messages[-1], cut_off=True)
        return self._build_conversation(messages, is_table_row=not has_turns)

    def read_prompt(self) -> Conversation:
        """Returns the prompt. Context keys must match exactly; others go to the environment."""
        if self.file_row and self.file_row.answer_error:
            raise UserError(self.file_row.answer_error)
        self._keys = {
            n: k for n, k in self._keys.items() if n == k or n not in (*_CONTEXT_KEYS, *_TOOL_KEYS)
        }
        name, raw_value = self._consume_field(*_QUESTION_KEYS)
        messages = [] if raw_value else self._read_turns()
        if not messages:
            name, raw_value = (name, raw_value) if name else self._consume_field("instruction")
            if not name:
                raise _create_missing_key_error("`prompt`", self._row)
            if isinstance(raw_value, str) and not raw_value.strip():
                raise UserError("the prompt is empty.")
            is_alpaca = name == "instruction"
            messages = (
                self._build_prompt_messages(name, raw_value)
                if is_alpaca
                else _parse_prompt_messages(raw_value, name)
            )
        return self._build_conversation(messages)

    def _read_turns(self) -> list[Message]:
        name, turns = self._consume_field(*_TURN_KEYS)
        turns = decode_json_field(turns, name)
        if name == "history" and (not turns or any(map(self.peek_field, _PROMPT_KEYS))):
            return []  # Alpaca's, which goes before the prompt
        if turns not in (None, ""):
            return parse_message_list(turns)
        if isinstance(request := self.peek_field("input"), dict) and "messages" in request:
            return parse_message_list(
                self._consume_field("input")[1]["messages"]
            )  # OpenAI's preference format
        request = decode_json_field(self._consume_field(_REQUEST_KEY)[1], _REQUEST_KEY)
        if not isinstance(request, dict):
            return []
        system_messages = (
            [Message("system", extract_content_text(request["instructions"]))]
            if request.get("instructions")
            else []
        )
        return system_messages + _parse_field_messages(request.get("input"), "user", "input")

    def _build_prompt_messages(self, name: str, raw_value: Any) -> list[Message]:
        """Returns the prompt's messages, merged with the row's history, input and context."""
        if not name:
            return []
        if isinstance(raw_value, str) and raw_value.rstrip().endswith("\n\nAssistant:"):
            raw_value = parse_transcript_turns(raw_value)[:-1] or raw_value
        messages = _parse_prompt_messages(raw_value, name)
        extra_keys = _PROMPT_KEYS[1:] if name == "instruction" else ("input",) * (name != "input")
        for key in (*extra_keys, "context"):
            if key == "context" and isinstance(self.peek_field(key), list):
                continue  # passages, which are documents
            if (value := self._consume_field(key)[1]) in (None, "", [], {}):
                continue
            with error_context(f"`{key}`"):
                is_turns = key in _QUESTION_KEYS and isinstance(value, list)
                text, last = "" if is_turns else _parse_scalar_text(value), messages[-1].content
            # Often one key has the fully formatted prompt, and the others have its parts.
            is_full_prompt = key in _QUESTION_KEYS and last.strip() and last.strip() in text
            is_quoted = len(text) >= _MIN_QUOTE_CHARACTERS and text.strip() in last
            if is_turns:
                messages = _parse_prompt_messages(value, key)
            elif text.strip() and not is_full_prompt and not is_quoted:
                messages[-1] = replace(messages[-1], content=f"{last}\n\n{text}" if last else text)
            elif is_full_prompt and self.peek_field("input") is None:
                messages[-1] = replace(messages[-1], content=text)
        return self._read_history() + messages

    def _read_history(self) -> list[Message]:
        history = decode_json_field(self._consume_field("history")[1], "history")
        if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
            history = [
                {"role": role, "content": text}
                for pair in history
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        return parse_message_list(history) if history else []

    def _append_reply(
        self, prompt_messages: list[Message], name: str, raw_value: Any
    ) -> list[Message]:
        reply = self._parse_reply(
            name, raw_value, may_contain_prompt=not prompt_messages or name == "chosen"
        )
        if reply[0].role != "assistant":  # it repeats the prompt
            prompt_messages = [
                message
                for message in prompt_messages[:1]
                if message.role == "system" != reply[0].role
            ]
        elif not prompt_messages:
            return []
        elif prompt_messages[-1].role == "assistant":  # the prompt ends with a prefill of the reply
            reply[0] = replace(reply[0], content=prompt_messages.pop().content + reply[0].content)
        if not isinstance(raw_value, list) and (
            reasoning := self._consume_field(*REASONING_KEYS)[1]
        ):
            reply[-1] = replace(reply[-1], reasoning=extract_content_text(reasoning))
        return prompt_messages + reply

    def _parse_reply(self, name: str, raw_value: Any, may_contain_prompt: bool) -> list[Message]:
        if isinstance(raw_value, str):
            # A reply may itself be JSON, so it is parsed as messages only if that is unambiguous.
            with suppress(UserError):
                if _JSON_START.match(raw_value):
                    reply = self._parse_reply(
                        name, decode_json_field(raw_value, name), may_contain_prompt
                    )
                    has_message_keys = (
                        '"role"' in raw_value or '"from"' in raw_value or '"call_id"' in raw_value
                    )
                    has_valid_role = may_contain_prompt or reply[0].role == "assistant"
                    if has_valid_role and (
                        has_message_keys or (reply[0].tool_calls and self.peek_field("tools"))
                    ):
                        return reply
            raw_value = (may_contain_prompt and parse_transcript_turns(raw_value)) or raw_value
        elif isinstance(raw_value, dict) and isinstance(
            raw_value.get("output"), list
        ):  # a Responses API object
            reply = _parse_field_messages(raw_value["output"], "assistant", name)
            return (
                [*reply[:-1], replace(reply[-1], cut_off=True)]
                if raw_value.get("status") == "incomplete"
                else reply
            )
        elif isinstance(raw_value, list) and raw_value and all(map(_is_bare_call, raw_value)):
            raw_value = {"tool_calls": raw_value}
        elif isinstance(raw_value, list) and raw_value and isinstance(raw_value[0], str):
            raise UserError(f"`{name}` is a list of texts. Map one, as in response={name}.0.")
        return _parse_field_messages(raw_value, "assistant", name)

    def _build_conversation(
        self, messages: list[Message], is_table_row: bool = False
    ) -> Conversation:
        if messages[0].role != "system":
            names = _SYSTEM_KEYS if is_table_row else _SYSTEM_KEYS[:1]
            if system := self._consume_field(*names)[1]:
                messages.insert(0, Message("system", extract_content_text(system)))
        documents = self._consume_field("documents")[1]
        if is_table_row and not documents and isinstance(self.peek_field("context"), list):
            documents = self._consume_field("context")[1]
        return Conversation(tuple(messages), self.read_tools(), _parse_documents(documents))

    def read_tools(self) -> tuple[dict[str, Any], ...]:
        tools = self._consume_field("tools")[1] or self._consume_field("functions")[1]
        for container_key in (_REQUEST_KEY, "response", "input"):
            container = (
                decode_json_field(self.peek_field(container_key), container_key)
                if container_key == _REQUEST_KEY
                else self.peek_field(container_key)
            )
            tools = tools or (container.get("tools") if isinstance(container, dict) else None)
        return (
            tuple(map(normalize_tool_definition, parse_object_list(tools, "tools")))
            if tools
            else ()
        )


def _create_missing_key_error(missing_keys: str, row: dict[str, Any]) -> UnknownRowFormatError:
    non_null_values = {key: value for key, value in row.items() if value is not None}
    return UnknownRowFormatError(
        f"the row has no {missing_keys}, only {format_row_keys(non_null_values)}. "
        "If it goes by another name, map it with `fields`."
    )


def _parse_scalar_text(value: Any) -> str:
    return (
        str(value)
        if type(value) in (int, float) and value == value
        else extract_content_text(value)
    )


def _is_bare_call(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"name", "arguments"}


def _parse_prompt_messages(raw_value: Any, name: str) -> list[Message]:
    if isinstance(raw_value, str) and (
        _JSON_START.match(raw_value) or _PYTHON_TURNS.match(raw_value)
    ):
        if _PYTHON_TURNS.match(raw_value) and raw_value.rstrip().endswith("}]"):
            decode_json_field(raw_value, name)  # raises an error with EXPORT_HINT
        with suppress(UserError):
            return parse_message_list(decode_json_field(raw_value, name))
    return _parse_field_messages(raw_value, "user", name)


def _parse_field_messages(raw_value: Any, role: str, name: str) -> list[Message]:
    if isinstance(raw_value, dict) and "0" in raw_value:
        raise UserError(f"`{name}` holds a whole column. {EXPORT_HINT}")
    try:
        if isinstance(raw_value, list):
            return parse_message_list(raw_value)
        if isinstance(raw_value, dict):
            return parse_message_list(
                [raw_value if "from" in raw_value else {"role": role} | raw_value]
            )
        return parse_message_list([{"role": role, "content": _parse_scalar_text(raw_value)}])
    except UserError as error:
        raise UserError(f"`{name}`: {error}") from None


def _parse_documents(raw_value: Any) -> tuple[dict[str, Any], ...]:
    if not raw_value:
        return ()
    if isinstance(raw_value, str) and re.match(r'\s*\[\s*[\]{"]', raw_value):
        raw_value = decode_json_field(raw_value, "documents")
    items = raw_value if isinstance(raw_value, list) else [raw_value]
    return tuple(
        parse_object_list([{"text": d} if isinstance(d, str) else d for d in items], "documents")
    )


def parse_chat_row(row: dict[str, Any], fields: Mapping[str, str] | None = None) -> Conversation:
    """Parses an SFT row. `fields` must already be applied to `row`."""
    conversation = RowReader(row, fields).read_chat()
    size, has_reply = 0, False
    for message in conversation.messages:
        size += len(message.content) + len(message.reasoning)
        has_reply |= message.role == "assistant"
    if not has_reply:
        raise UserError("there is no assistant message to learn from.")
    if size > MAX_CHAT_CHARACTERS:
        raise UserError(
            f"the chat has {size:,} characters, and the limit is {MAX_CHAT_CHARACTERS:,}. "
            "Remove or split the row; curation drops it as `too_long`."
        )
    return conversation


def parse_prompt_row(row: dict[str, Any]) -> Conversation:
    """Parses the prompt of an RL or eval row."""
    conversation = RowReader(row).read_prompt()
    if conversation.messages[-1].role == "assistant":
        raise UserError("the prompt ends with an assistant message. It must stop before the reply.")
    return conversation


def parse_reply_row(row: dict[str, Any]) -> Message:
    """Parses the `response` of a `pluton score` row: text or an assistant message."""
    if "response" not in row:
        raise _create_missing_key_error("`response`", row)
    response = row["response"]
    if isinstance(response, dict) and "output" in response:
        response = response["output"]
    elif not isinstance(response, dict):
        response = {"content": response}
    return _parse_field_messages(response, "assistant", "response")[-1]
