"""Detects a chat's language with CLD2. Code, numbers and very short text have no language."""

import re

import pycld2

from pluton.core.messages import Conversation
from pluton.data.prose import extract_prose

GRANITE_LANGUAGES = ("en", "de", "es", "fr", "ja", "pt", "ar", "cs", "it", "ko", "nl", "zh")
_ISO_CODES = {"zh-Hant": "zh", "iw": "he", "jw": "jv"}  # where CLD2's codes differ
KNOWN_LANGUAGES = frozenset(
    _ISO_CODES.get(code, code)
    for name, code in pycld2.LANGUAGES
    if name in pycld2.DETECTED_LANGUAGES
)

_SAMPLE_BYTES = 600
_MAX_ENGLISH_BYTES_PER_CHARACTER = 1.03  # allows for curly quotes
_CONFIRMATION_CHARACTERS = 4000
_CODE_SPACING = 40  # characters for each indent, bracket or equals sign
_MIN_TEXT_BYTES = 40
_MIN_LANGUAGE_PERCENT = 70
_ENGLISH_STOP_WORD = re.compile(r" (?:that|with|and|you|your|this|which|from|would|about) ")


def find_disallowed_language(chat: Conversation, allowed: frozenset[str]) -> str | None:
    """Returns the user's or assistant's language if it is confidently not in `allowed`."""
    for role in ("assistant", "user"):
        texts = [message.content for message in chat.messages if message.role == role]
        sample = texts[0] if texts and len(texts[0]) > _SAMPLE_BYTES else "\n".join(texts)
        sample = sample[:_SAMPLE_BYTES]
        size = len(sample) if sample.isascii() else len(sample.encode())
        if (
            "en" in allowed
            and size < len(sample) * _MAX_ENGLISH_BYTES_PER_CHARACTER
            and _is_english_or_code(sample)
        ):
            continue
        # Code and names cause false positives, but stripping them is slow, so it runs second.
        if _detect_disallowed(sample[: _SAMPLE_BYTES * len(sample) // (size or 1)], allowed):  # noqa: SIM102
            if language := _detect_disallowed(_strip_code_and_names("\n".join(texts)), allowed):
                return language
    return None


def _strip_code_and_names(text: str) -> str:
    return " ".join(
        word
        for word in extract_prose(text[:_CONFIRMATION_CHARACTERS]).split()
        if not word.istitle()
    )


def _is_english_or_code(text: str) -> bool:
    """Lets most chats skip CLD2, which takes longer than all other rules together."""
    return (
        " the " in text
        or (text.count("\n  ") + text.count("(") + text.count("=")) * _CODE_SPACING > len(text)
        or _ENGLISH_STOP_WORD.search(text) is not None
    )


def detect_text_language(text: str, best_effort: bool = True) -> str | None:
    """With `best_effort`, it returns a guess even for one or two words."""
    code = _run_cld2(text, best_effort)[0]
    return code if code in KNOWN_LANGUAGES else None


def _run_cld2(text: str, best_effort: bool = False) -> tuple[str, bool]:
    """Returns the language code, and whether the detection is confident."""
    options = {"isPlainText": True, "bestEffort": best_effort}
    try:
        is_reliable, size, guesses = pycld2.detect(text, **options)
    except pycld2.error, ValueError:  # CLD2 rejects control characters
        printable = "".join(c if c.isprintable() else " " for c in text)
        is_reliable, size, guesses = pycld2.detect(printable, **options)
    _, code, percent, _ = guesses[0]
    is_confident = is_reliable and size >= _MIN_TEXT_BYTES and percent >= _MIN_LANGUAGE_PERCENT
    return _ISO_CODES.get(code, code), is_confident


def _detect_disallowed(text: str, allowed: frozenset[str]) -> str | None:
    code, is_confident = _run_cld2(text)
    # `xx-` is a script with no language, as the Greek or Fraktur letters of a formula.
    return (
        code if is_confident and code not in allowed and not code.startswith(("xx", "un")) else None
    )
