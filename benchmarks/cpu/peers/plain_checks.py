"""A simple reimplementation of Pluton's default checks, for the `datasets` peer."""

import hashlib
import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

import jsonschema
import pycld2

Message = dict[str, Any]

LANGUAGES = {
    "en",
    "de",
    "es",
    "fr",
    "ja",
    "pt",
    "ar",
    "cs",
    "it",
    "ko",
    "nl",
    "zh",
    "zh-Hant",
    "un",
}
CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.DOTALL)
CODE_LINE = re.compile(r"^(?:\t|  |#!).*|^.*[;{}=(].*$", re.MULTILINE)
SPECIAL_TOKENS = re.compile(
    r"<\|\w+\|>|\[/?INST\]|<</?SYS>>|</s>|</?think>|<(?:start|end)_of_turn>"
)
TRUNCATED_ENDING = re.compile(r"(?:\S+ ){5}\S*(?:,|\b(?:the|an?|and|or|but|of|because))\Z")
ALLOWED_NEXT_ROLES = {
    "system": {"system", "user"},
    "user": {"assistant"},
    "assistant": {"user", "tool"},
    "tool": {"tool", "assistant", "user"},
}


def normalize_message(message: Message) -> Message:
    text = message["content"]
    if message["role"] == "tool" or "\n " in text or "\n\t" in text:
        return message
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u200b", ""))
    return message | {"content": text.strip()}


def is_repetitive(text: str) -> bool:
    cli_arguments = text.split()
    ngrams = list(zip(*(cli_arguments[shift:] for shift in range(5)), strict=False))
    return len(ngrams) >= 12 and len(set(ngrams)) < 0.4 * len(ngrams)


def is_unsupported_language(text: str) -> bool:
    try:
        is_reliable, size, detections = pycld2.detect(text, isPlainText=True)
    except pycld2.error:
        return False
    return (
        is_reliable and size >= 40 and detections[0][1] not in LANGUAGES and detections[0][2] >= 70
    )


@lru_cache(maxsize=1024)
def build_validators(tools: str) -> dict[str, Any]:
    functions = [tool["function"] for tool in json.loads(tools)]
    return {f["name"]: jsonschema.Draft202012Validator(f.get("parameters", {})) for f in functions}


def is_valid_chat(messages: list[Message], tools: str | None) -> bool:
    if sum(len(message["content"]) for message in messages) > 500_000:
        return False
    previous = "system"
    for message in messages:
        role, text, calls = message["role"], message["content"], message.get("tool_calls")
        if role not in ALLOWED_NEXT_ROLES[previous] or not (text or calls or role == "tool"):
            return False
        prose, previous = CODE.sub(" ", text), role
        if role != "tool" and SPECIAL_TOKENS.search(prose):
            return False
        if role == "assistant" and (text.count("```") % 2 or is_repetitive(prose)):
            return False
        for function in (call["function"] for call in calls or () if tools):
            validator = build_validators(tools).get(function["name"])
            if not validator or not validator.is_valid(json.loads(function["arguments"])):
                return False
    if text.rpartition(" ")[2].rstrip(",").isalpha() and TRUNCATED_ENDING.search(prose[-80:]):
        return False
    for role in ("assistant", "user"):
        role_text = "\n".join(m["content"] for m in messages if m["role"] == role)[:600]
        if is_unsupported_language(role_text) and is_unsupported_language(
            CODE_LINE.sub("", CODE.sub(" ", role_text))
        ):
            return False
    return previous == "assistant"


def check_chat(messages: list[Message], tools: str | None) -> tuple[list[Message], str | None]:
    """Returns the normalized messages and their digest, which is None if they are rejected."""
    messages = [normalize_message(message) for message in messages]
    if not is_valid_chat(messages, tools):
        return messages, None
    canonical = json.dumps([tools and json.loads(tools), messages], sort_keys=True)
    return messages, hashlib.sha256(canonical.encode()).hexdigest()
