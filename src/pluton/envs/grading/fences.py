"""Finds the fenced blocks of a Markdown reply, in time that is linear in its length."""

import re
from collections.abc import Collection
from dataclasses import dataclass

_LINE_END = re.compile(r"\r\n?|\n")
_TILDES = re.compile(r" *+(~{3,}+)")
_BACKTICKS = re.compile(r"`{3,}+")
_TAG = re.compile(r"(?<=```)</answer>|<answer>(?=```)")
_LANGUAGE = re.compile(r"[\w+#-]*")


@dataclass(frozen=True)
class FencedBlock:
    language: str  # lowercase, and empty if the fence has no info string
    text: str


def parse_fenced_blocks(reply: str) -> list[FencedBlock]:
    """Parses leniently: a fence may be on a line with text, and the last block may be unclosed."""
    blocks: list[FencedBlock] = []
    fence, language, indent = "", "", 0
    lines: list[str] = []
    for line in _LINE_END.split(_TAG.sub("", reply)):
        depth = len(line) - len(line.lstrip(" "))
        if not fence:
            if not (match := _TILDES.match(line) or _BACKTICKS.search(line)):
                continue
            info = line[match.end() :].strip()
            if "```" in info:  # all on one line
                blocks.append(FencedBlock("", info.partition("```")[0].strip()))
            elif len(info.split()) < 2 or not line[: match.start()].strip():  # else it is prose
                fence, language, indent, lines = match[0].strip(), _parse_language(info), depth, []
            continue
        after = line.lstrip(" ").lstrip(fence[0]).rstrip()
        # Text may follow a closing fence, but a single word adjacent to a fence names a language.
        if line.startswith(fence, depth) and depth <= indent + 3 and not _LANGUAGE.fullmatch(after):
            line = fence
        before = line.rstrip().rstrip(fence[0])
        is_closing = len(line.rstrip()) - len(before) >= len(fence)
        # An indented fence is part of the code, as in a docstring. After `#`, it is in a comment.
        is_code = depth > indent + 3 if not before.strip() else "#" in before or "~" in fence
        if is_closing and not is_code:
            lines += [before[min(depth, indent) :]] if before.strip() else []
            blocks.append(FencedBlock(language, "\n".join(lines)))
            fence = ""
        else:
            lines.append(line[min(depth, indent) :])
    return [*blocks, FencedBlock(language, "\n".join(lines))] if fence else blocks


def _parse_language(info: str) -> str:
    match = _LANGUAGE.match(info.lstrip("{."))
    return match[0].lower() if match else ""


def extract_code_blocks(reply: str, languages: Collection[str]) -> list[str]:
    """Returns the blocks in `languages`, else the untagged blocks, else the reply as bare code."""
    blocks = [block for block in parse_fenced_blocks(reply) if block.text.strip()]
    tagged_texts = [block.text for block in blocks if block.language in languages]
    unfenced_text = reply.rstrip().removesuffix("```")  # it closes a fence that the prompt opened
    if unfenced_text.endswith("</answer>"):
        unfenced_text = unfenced_text.removesuffix("</answer>").rpartition("<answer>")[2]
    texts = (
        tagged_texts or [block.text for block in blocks if not block.language] or [unfenced_text]
    )
    return [text for text in texts if text.strip()]
