"""Rules for the order and size of a chat's turns. Each returns an error detail, or None."""

import msgspec

from pluton.core.messages import Conversation, Message

_encode = msgspec.json.Encoder().encode


def find_role_order_error(chat: Conversation) -> str | None:
    previous = "system"
    calling_message: Message | None = None  # the assistant message whose tool results are pending
    result_ids: list[str | None] = []
    has_user = has_greeting = has_response = False
    for number, message in enumerate(chat.messages, 1):
        role = message.role
        if role == "tool":
            if not calling_message or len(result_ids) == len(calling_message.tool_calls):
                return f"message {number} is a tool result that no call asked for"
            result_ids.append(message.tool_call_id)
        else:
            if calling_message and not _has_all_results(calling_message, result_ids):
                return f"the calls before message {number} do not each have their result"
            if role == previous == "assistant" or (role == "system" != previous):
                return f"message {number} is from the {role}, after the {previous}"
            if role == "assistant":
                has_greeting |= not has_user
                has_response |= has_user
            has_user |= role == "user"
            calling_message, result_ids = message if message.tool_calls else None, []
        previous = role
    return "the assistant never replies to a user" if has_greeting and not has_response else None


def _has_all_results(calling_message: Message, result_ids: list[str | None]) -> bool:
    """Without call ids, one result may answer several calls."""
    call_ids = [call.id for call in calling_message.tool_calls]
    if not result_ids or None in call_ids or None in result_ids:
        return bool(result_ids)
    return set(call_ids) == set(result_ids)


def find_empty_message(chat: Conversation) -> str | None:
    for number, message in enumerate(chat.messages, 1):
        is_blank = not message.content or message.content.isspace()
        if is_blank and message.role in ("user", "assistant") and not message.tool_calls:
            return f"message {number}, from the {message.role}, has no text"
    return None


def count_characters(chat: Conversation) -> int:
    total = len(_encode(chat.tools + chat.documents)) if chat.tools or chat.documents else 0
    for message in chat.messages:
        total += len(message.content) + len(message.reasoning)
        if message.tool_calls:
            total += sum(len(_encode(call.arguments)) for call in message.tool_calls)
    return total
