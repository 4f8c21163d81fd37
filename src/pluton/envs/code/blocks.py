"""Selects the code blocks of a reply that form its solution, without running any test."""

import re
import textwrap

from pluton.envs.code.imports import remove_star_imports
from pluton.envs.code.tasks import FunctionTests

_READS_INPUT = re.compile(r"\binput\(|stdin|fileinput|(?:open|read)\(0")
_PRINTS = re.compile(r"\bprint\b|stdout|\bwrite(?:lines)?\(")
_DEFINITION = re.compile(r"^(?:def|class) ++(\w++)", re.M)
_CALL = re.compile(r"\b(\w++)\(")
_TOP_LEVEL_STATEMENT = re.compile(r"^(?!(?:def|class|import|from)\b|[\w, ]++=)\w", re.M)
_COMMENT_OR_IMPORT = re.compile(r'"""(?s:.*?)"""|#.*|^(?:import|from) .*', re.M)
_SIGNATURE = re.compile(r"(?:class \w++:\s*+)?def \w++\([^()]*+\)[^:\n]*+:?\s*+(?:\.\.\.|pass)?")


def _find_last_revision(blocks: list[str], candidates: list[int]) -> int:
    """Returns the index of the last candidate that is not a short excerpt of the previous one."""
    selected_index, previous_lines = -1, set[str]()
    for index in candidates:
        lines = set(map(str.strip, blocks[index].split("\n"))) - {"", "..."}
        if not (lines <= previous_lines and 2 * len(lines) <= len(previous_lines)):
            selected_index, previous_lines = index, lines
    return selected_index


def extract_program(blocks: list[str]) -> str:
    blocks = list(map(textwrap.dedent, blocks))
    input_indices = [index for index, block in enumerate(blocks) if _READS_INPUT.search(block)]
    if not (
        complete_indices := [index for index in input_indices if _PRINTS.search(blocks[index])]
    ):
        return (
            "\n".join(blocks) if input_indices else blocks[-1]
        )  # the program is split over several blocks
    index = _find_last_revision(blocks, complete_indices)
    main = blocks[index]
    defined_names = set(_DEFINITION.findall(main))
    missing_names = set(_CALL.findall(main)) - defined_names
    helpers = [
        block
        for block in blocks[:index]
        if missing_names.intersection(_DEFINITION.findall(block))
        and not _TOP_LEVEL_STATEMENT.search(block)
    ]
    callers = [
        block
        for block in blocks[index + 1 :]
        if defined_names.intersection(_CALL.findall(block)) and not _DEFINITION.search(block)
    ]
    return "\n".join([*helpers, main, *([] if _TOP_LEVEL_STATEMENT.search(main) else callers[-1:])])


def extract_function(blocks: list[str], tests: FunctionTests) -> tuple[list[str], list[str]]:
    """Returns the other blocks, and candidates for the main source. The first to compile runs."""
    blocks = [
        b for b in blocks if not _SIGNATURE.fullmatch(_COMMENT_OR_IMPORT.sub("", b).strip())
    ] or blocks
    names = "|".join(tests.names)
    definition_pattern = re.compile(
        rf"^(?:(?:def|class) +(?:{names}|Solution)\b|(?:{names}) *=)", re.M
    )
    sources = list(map(textwrap.dedent, blocks))
    if defining_indices := [
        index for index, source in enumerate(sources) if definition_pattern.search(source)
    ]:
        index = _find_last_revision(sources, defining_indices)
        return blocks[:index] + blocks[index + 1 :], [sources[index]]
    if not tests.stub:
        return blocks[:-1], blocks[-1:]
    body = next((block for block in reversed(blocks) if "return" in block), blocks[0])
    stub = remove_star_imports(tests.stub)  # the preamble has already executed them
    # The body may lack the indentation of its first line, or of all lines.
    body_variants = (body, f"    {body.lstrip()}", textwrap.indent(body, "    "))
    return [], [stub + variant for variant in body_variants]
