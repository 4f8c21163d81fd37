"""Separates prose from code, so that checks and fixes for prose do not touch code."""

import re

# A fence that is never closed runs to the end.
_MARKDOWN_CODE = re.compile(r"(`{3,}+|~{3,}+)(?s:.*?)(?:\1|\Z)|`[^`\n]{1,500}`")
_CODE_LINE = re.compile(
    r"^(?: {2,}+[^\s*\d-]|#!|#include|@@ |\+[^\s\d]|\$ | ?(?:def|import|class|return|SELECT) )|\t"
    r"|[;{}>]\r?$| :: |[\w\]] ?[-+:=]?= ?[\w\"'\[{(]|\w\([\w\"')]",
    re.MULTILINE,
)


def split_code_spans(text: str) -> list[tuple[str, bool]]:
    """Returns (segment, is_code) pairs, where code is a Markdown fence or inline span."""
    segments, position = [], 0
    for code in _MARKDOWN_CODE.finditer(text):
        segments += [(text[position : code.start()], False), (code[0], True)]
        position = code.end()
    return [*segments, (text[position:], False)]


def strip_markdown_code(text: str) -> str:
    return _MARKDOWN_CODE.sub(" ", text) if "`" in text or "~~~" in text else text


def is_code_like(text: str) -> bool:
    """A heuristic for unfenced text, biased toward returning True."""
    return _CODE_LINE.search(text) is not None


def extract_prose(text: str) -> str:
    lines = strip_markdown_code(text).split("\n")
    words = " ".join(line for line in lines if not is_code_like(line)).split()
    return " ".join(word for word in words if "://" not in word)
