"""nano's pre-training text: part of Python's standard library, and generated problems."""

import ast
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from pluton.core.errors import UserError
from pluton.recipe.builtin.nano_problems import (
    CALCULATION,
    GREETING,
    INSTRUCTION,
    MODES,
    RANKING,
    NanoProblem,
    Row,
)

_PACKAGES = ("json", "logging", "email", "http", "concurrent/futures", "unittest")
_FILES_PER_PACKAGE = 8
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_TRANSLATIONS = [
    {
        "Which is the": "Welche ist die",
        "smallest": "kleinste",
        "largest": "größte",
        " or ": " oder ",
    },
    {"Which is the": "Quel est le plus", "smallest": "petit", "largest": "grand", " or ": " ou "},
    {"Which is the": "Qual é o", "smallest": "menor", "largest": "maior", " or ": " ou "},
]


def read_stdlib_text() -> dict[str, list[Row]]:
    """This text varies with the Python version, so no eval is derived from it."""
    root = Path(sysconfig.get_path("stdlib"))
    code = [
        {"repo": package, "path": path.name, "text": path.read_text(encoding="utf-8")}
        for package in _PACKAGES
        for path in sorted((root / package).glob("*.py"))[:_FILES_PER_PACKAGE]
    ]
    if not code:
        raise UserError(f"`nano` reads Python's library as text, and {root} has no source files.")
    nodes = (node for file in code for node in ast.walk(ast.parse(file["text"])))
    docstrings = [ast.get_docstring(node) for node in nodes if isinstance(node, _DOCUMENTED)]
    return {
        "code": code,
        "docstrings": [{"text": text} for text in docstrings if text],
        "manual": [{"text": text} for text in dict.fromkeys(topics.values())],
    }


def generate_problem_text(rng: Random) -> dict[str, list[Row]]:
    """Uses only correct replies."""
    texts = {
        "math": [
            _format_solution(p, rng.choice(MODES)) for p in RANKING.sample_problems(16_000, rng)
        ],
        "multilingual": [
            _translate_text(_format_solution(p, "off"), rng)
            for p in RANKING.sample_problems(2000, rng)
        ],
        "domain": [_format_solution(p, "off") for p in GREETING.sample_problems(1000, rng)],
        "synthetic": [
            _format_solution(p, rng.choice(MODES)) for p in CALCULATION.sample_problems(3000, rng)
        ],
        "reasoning": [_format_solution(p, "on") for p in RANKING.sample_problems(3000, rng)],
        "instructions": [_format_dialog(p) for p in INSTRUCTION.sample_problems(2000, rng)],
        "code_instructions": [
            _format_solution(p, rng.choice(MODES)) for p in CALCULATION.sample_problems(1500, rng)
        ],
    }
    return {name: [{"text": text} for text in documents] for name, documents in texts.items()}


def _format_solution(problem: NanoProblem, mode: str) -> str:
    reply = problem.correct
    answer = _format_tool_call(reply.call) if reply.call else reply.content
    return "\n".join(filter(None, [problem.task["prompt"], reply.get_reasoning(mode), answer]))


def _format_tool_call(call: Row) -> str:
    """Uses the chat template's format, without its special tokens."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in call["arguments"].items())
    return f"<function={call['name']}>\n{values}</function>"


def _format_dialog(problem: NanoProblem) -> str:
    """Includes the role names, so that the tokenizer learns a token for each."""
    return f"system\nuser\n{problem.task['prompt']}\nassistant\n{problem.correct.content}"


def _translate_text(text: str, rng: Random) -> str:
    for english, foreign in rng.choice(_TRANSLATIONS).items():
        text = text.replace(english, foreign)
    return text
