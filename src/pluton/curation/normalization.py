"""Normalizes chats without changing their meaning. Code and tool output are not modified."""

import re
import unicodedata

from msgspec.structs import replace

from pluton.chat.parsing import extract_reasoning, extract_tool_calls
from pluton.core.messages import Conversation, Message
from pluton.data.prose import is_code_like, split_code_spans

# NUL, the zero-width space and the byte-order mark. Emoji and some scripts need the joiners.
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
# Decomposed (NFD) letters, as macOS writes them. Full NFC would also replace some kanji.
_DECOMPOSED = re.compile(r"[^\W\d_][\u0300-\u036f\u3099\u309a]{1,8}|[\u1100-\u11ff]{2,99}")
_TOOL_RESPONSE = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_BLANK_START = re.compile(r"\A\ufeff*(?:[ \t\r]*\n)*")


def normalize_message_text(text: str) -> str:
    is_plain = text.isascii() or (
        "\u200b" not in text and "\ufeff" not in text and unicodedata.is_normalized("NFC", text)
    )
    if is_plain and "\r" not in text and "\0" not in text and text == text.strip():
        return text
    segments = split_code_spans(text)
    if any(is_code_like(segment) for segment, is_code in segments if not is_code):
        return _BLANK_START.sub("", text)
    texts = [segment if is_code else _normalize_prose(segment) for segment, is_code in segments]
    texts[-1] = texts[-1].rstrip()
    text = _BLANK_START.sub("", "".join(texts))
    # Completion models emit a leading space. If other lines have one too, it is indentation.
    starts_prose = text[1:2].isupper() or (text[1:2].strip() and "\n" not in text)
    return text[1:] if text.startswith(" ") and starts_prose and "\n " not in text else text


def _normalize_prose(text: str) -> str:
    text = re.sub(r"\r++\n", "\n", _INVISIBLE.sub("", text))
    return _DECOMPOSED.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)


def normalize_chat(chat: Conversation, fixes: list[str]) -> Conversation:
    """Returns the normalized chat, and appends the name of each applied fix to `fixes`."""
    messages = []
    for message in chat.messages:
        if message.role == "assistant" and "<" in message.content:
            message = _extract_inline_markup(message, chat, fixes)
        if message.role == "tool" and (results := _unwrap_tool_responses(message)):
            messages += results
            fixes.append("inline_markup")
            continue
        if message.role in ("user", "assistant"):  # a system prompt is served verbatim
            content = normalize_message_text(message.content)
            reasoning = message.reasoning and normalize_message_text(message.reasoning)
            if content != message.content or reasoning != message.reasoning:
                message = replace(message, content=content, reasoning=reasoning)
                fixes.append("text")
        if message.role == "system" and not normalize_message_text(message.content):
            fixes.append("empty_system")
        else:
            messages.append(message)
    return replace(chat, messages=tuple(messages)) if fixes else chat


def _extract_inline_markup(reply: Message, chat: Conversation, fixes: list[str]) -> Message:
    if "think>" not in reply.content and "<tool_call>" not in reply.content:
        return reply
    parsed_reply = extract_tool_calls(extract_reasoning(reply), chat.tools)
    if parsed_reply.content == reply.content:
        return reply
    fixes.append("inline_markup")
    is_think_unclosed = "<think>" in reply.content and "</think>" not in reply.content
    return replace(
        parsed_reply, cut_off=reply.cut_off or (is_think_unclosed and not parsed_reply.tool_calls)
    )


def _unwrap_tool_responses(result: Message) -> list[Message]:
    """Strips `<tool_response>` tags, which the chat template adds itself."""
    texts, position = [], 0
    while match := _TOOL_RESPONSE.match(result.content, position):
        texts.append(match[1])
        position = match.end()
    return [replace(result, content=text) for text in texts if position == len(result.content)]


def drop_unanswered_turns(chat: Conversation, fixes: list[str]) -> Conversation:
    """Turns after the last reply contribute no loss, and some trainers reject them."""
    end = len(chat.messages)
    while end and chat.messages[end - 1].role != "assistant":
        end -= 1
    if end in (0, len(chat.messages)):
        return chat
    fixes.append("unanswered_turns")
    return chat.get_prefix(end)
