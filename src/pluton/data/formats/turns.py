"""Parses a list of turns in any supported format, and rejects ambiguous input."""

import json
import re
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from pluton.core.errors import UserError
from pluton.core.messages import Message, Role
from pluton.data.formats.loss_masks import is_message_trained
from pluton.data.formats.tool_formats import (
    decode_json_field,
    parse_object_list,
    parse_tool_call_object,
)

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's: the text is the call's JSON
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_KINDS = re.compile(r"(?:^|_)(?:text|image|image_url|audio)$")
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def parse_message_list(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not turns:
        raise UserError("expected a list of messages, each with a `role` and a `content`.")
    if isinstance(turns[0], str) and all(isinstance(turn, str) for turn in turns):
        return [Message("assistant" if n % 2 else "user", text) for n, text in enumerate(turns)]
    if isinstance(turns[0], dict) and "role" not in turns[0] and "from" not in turns[0]:
        turns = [turn for turn_pair in turns for turn in _split_turn_pair(turn_pair)]
    messages: list[Message] = []
    has_results = False
    expects_continuation = False  # the next turn may extend the last message
    for number, turn in enumerate(turns, 1):
        # Fast path for plain turns, because curation reads millions of them.
        if type(turn) is dict and len(turn) == 2 and not expects_continuation:
            role, content = turn.get("role"), turn.get("content")
            if type(content) is str and role in ("user", "assistant", "system"):
                messages.append(Message(role, content))
                continue
        try:
            expects_continuation = _append_turn(messages, turn, expects_continuation)
        except UserError as error:
            raise UserError(f"message {number}: {error}") from None
        has_results = has_results or messages[-1].role == "tool" or len(messages) > number
    return _sort_tool_results(messages) if has_results else messages


def _split_turn_pair(turn_pair: Any) -> list[Any]:
    """Splits ms-swift's `{human, assistant}` into turns. Other keys belong to the reply."""
    if not isinstance(turn_pair, dict):
        return [turn_pair]
    values = {key.strip().lower(): value for key, value in turn_pair.items()}
    user_key = "human" if "human" in values else "user"
    if user_key not in values or values.keys() & {"role", "from", "type"}:
        return [turn_pair]
    system = values.pop("system", None)
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": values.pop(user_key)})
    if (reply := values.pop("assistant", None)) is not None:
        turns.append(values | {"role": "assistant", "content": reply})
    elif any(values.values()):
        raise UserError(f"an exchange has `{user_key}` and no `assistant`.")
    return turns


def parse_transcript_turns(text: str) -> list[dict[str, str]]:
    """Parses a `Human: ... Assistant: ...` transcript. Returns an empty list for other text."""
    before, *parts = _TRANSCRIPT_TURN.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return []
    return [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]


def _append_turn(messages: list[Message], raw_turn: Any, expects_continuation: bool) -> bool:
    """Returns whether the next turn continues this message.

    Some formats store one message's reasoning, text and tool calls as separate turns.
    """
    if not isinstance(raw_turn, dict):
        raise UserError("expected an object with a `role` and a `content`.")
    turn = {key.strip().lower(): value for key, value in raw_turn.items()}
    turn = _convert_responses_item(turn) if "role" not in turn and "from" not in turn else turn
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker in _CALLING_ROLES:
        calls = decode_json_field(turn.get("content", turn.get("value")), speaker)
        turn = turn | {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    elif speaker not in _ROLES:
        raise UserError(
            f"the role `{speaker[:60]}` is unknown. Use system, user, assistant or tool."
        )
    *results, message = _parse_turn(_ROLES.get(speaker, "assistant"), turn, raw_turn)
    should_merge = expects_continuation or speaker in _CALLING_ROLES
    if should_merge and messages and messages[-1].role == message.role and not results:
        message = _merge_messages(messages.pop(), message)
    messages += [*results, message]
    # SWE-agent shows a demonstration as a user's message before the task.
    return turn.get("type") == "reasoning" or bool(turn.get("is_demo") and speaker == "user")


def _merge_messages(first: Message, second: Message) -> Message:
    return replace(
        second,
        content="\n\n".join(filter(None, (first.content, second.content))),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        tool_calls=first.tool_calls + second.tool_calls,
        trained=first.trained and second.trained,
    )


def _convert_responses_item(item: dict[str, Any]) -> dict[str, Any]:
    match item.get("type"):
        case "function_call":
            call = item | {"id": item.get("call_id")}
            return {"role": "function_call", "content": call, "status": item.get("status")}
        case "function_call_output":
            return {
                "role": "tool",
                "content": item.get("output"),
                "tool_call_id": item.get("call_id"),
            }
        case "reasoning":
            parts = parse_object_list(item.get("content") or item.get("summary"), "summary")
            text = "\n\n".join(_get_part_text(part) for part in parts)
            return {"role": "assistant", "type": "reasoning", "content": "", "reasoning": text}
    keys = ", ".join(key[:60] for key in item)
    raise UserError(f"expected an object with a `role` and a `content`, and found {keys}.")


def _parse_turn(role: Role, turn: dict[str, Any], raw_turn: dict[str, Any]) -> list[Message]:
    """Returns any tool results embedded in the turn's content, followed by its message."""
    content = turn.get("content", turn.get("value", turn.get("parts")))
    if content is None:
        content = "" if role == "tool" and "content" in turn else turn.get("refusal")
    raw_calls = parse_object_list(turn.get("tool_calls"), "tool_calls")
    legacy_calls = [turn[key] for key in _CALLING_ROLES if turn.get(key) and not raw_calls]
    calls = [parse_tool_call_object(call) for call in (*raw_calls, *legacy_calls)]
    reasoning_texts = [extract_content_text(turn[key]) for key in REASONING_KEYS if turn.get(key)][
        :1
    ]
    if content is None and not calls and not reasoning_texts:
        raise UserError("it has no `content`.")
    texts, results = [], []
    if role == "tool" and not isinstance(content, str) and not _is_content_part_list(content):
        content = json.dumps(content, ensure_ascii=False)
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING_KEYS:
            reasoning_texts.append(_get_part_text(part))
        elif kind in ("tool_call", "tool_use"):
            calls.append(parse_tool_call_object(part.get("value", part)))
        elif kind == "tool_result":
            text = extract_content_text(part.get("content") or "")
            results.append(
                Message("tool", text, tool_call_id=_get_string_field(part, "tool_use_id"))
            )
        else:
            texts.append(part)
    if (calls or reasoning_texts) and role != "assistant":
        raise UserError("only an assistant message can have tool calls or reasoning.")
    parts = [part for part in content if isinstance(part, dict)] if type(content) is list else []
    if role == "assistant" and calls:
        parts += (
            [*raw_calls, {}] if content and type(content) is str else raw_calls
        )  # {} is the text
    is_trained = is_message_trained(raw_turn, parts, role)
    if results and not texts:
        return results
    message = Message(
        role=role,
        content=extract_content_text(
            texts if isinstance(content, list) else "" if content is None else content
        ),
        reasoning="\n\n".join(reasoning_texts),
        tool_calls=tuple(calls),
        tool_call_id=_get_string_field(turn, "tool_call_id")
        or _get_string_field(turn, "tool_call_ids"),
        name=_get_string_field(turn, "name"),
        trained=is_trained,
        cut_off=turn.get("finish_reason") == "length" or turn.get("status") == "incomplete",
    )
    return [*results, message]


def _get_string_field(container: dict[str, Any], key: str) -> str | None:
    value = container.get(key)
    value = value[0] if isinstance(value, list) and value else value
    return None if value in (None, []) else str(value)


def _is_content_part_list(content: Any) -> bool:
    """Distinguishes content parts from a tool result whose data is a list."""
    return (
        isinstance(content, list)
        and all(
            isinstance(part, dict) and ("type" in part or set(part) == {"text"}) for part in content
        )
        and any(_PART_KINDS.search(str(part.get("type", "text"))) for part in content)
    )


def extract_content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UserError(f"expected text, not {json.dumps(content)[:40]}. Put it in quotes.")
    for part in content:
        if not isinstance(part, dict) or not str(part.get("type", "text")).endswith("text"):
            raise _create_non_text_error(part)
    return "\n".join(map(_get_part_text, content))


def _get_part_text(part: dict[str, Any]) -> str:
    for key in ("text", "value", "thinking"):
        if isinstance(part.get(key), str):
            return part[key]
    raise _create_non_text_error(part)


def _create_non_text_error(part: Any) -> UserError:
    return UserError(
        f'the part {json.dumps(part)[:40]} is not text: {{"type": "text", "text": "..."}}.'
    )


def _sort_tool_results(messages: list[Message]) -> list[Message]:
    """Sorts results into call order. Templates render no ids, so only position links the two."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        group_messages = list(group)
        calls = ordered[-1].tool_calls if is_result and ordered else ()
        index_by_id = {call.id: index for index, call in enumerate(calls)}
        if all(message.tool_call_id in index_by_id for message in group_messages):
            group_messages.sort(key=lambda message: index_by_id[message.tool_call_id])
        ordered += group_messages
    return ordered
