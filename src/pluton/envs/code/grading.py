"""Runs a reply against a task's tests. Tests and expected outputs never enter its sandbox."""

import marshal
import math
import re
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from pluton.core.errors import GraderFault
from pluton.envs.base import Grade, quote_value
from pluton.envs.code.blocks import extract_function, extract_program
from pluton.envs.code.imports import build_package_files, find_implicit_imports
from pluton.envs.code.tasks import FunctionTests, ProgramTests
from pluton.envs.grading.fences import extract_code_blocks
from pluton.envs.sandbox import (
    Command,
    CommandResult,
    CommandRunner,
    Limits,
    compile_scripts,
    python,
)
from pluton.envs.sandbox.commands import MB

_LANGUAGES = ("python", "python3", "py", "py3")
_DECIMAL = re.compile(r"[-+]?\d*+\.\d++(?:[eE][-+]?\d++)?")
_NUMBER = re.compile(r"[-+]?[0-9.]++(?:[eE][-+]?[0-9]++)?")
_TOLERANCE = 1e-6  # absolute or relative, as in programming contests
_MAX_REPLY_CHARACTERS = 4_000_000
# In `node.children.append(x)`, the container must be passed by reference.
_MUTATED_ATTRIBUTE = re.compile(
    r"\.(\w++)(?:\[[^][\n]*+\] *+[-+*|]?=(?!=)"
    r"|\.(?:append|extend|insert|add|update|remove|discard|pop|clear|sort|setdefault)\w*+\()"
)
_SHARED_MODULES = ("code_channel", "code_peer", "code_runtime")


def grade_code(
    tests: ProgramTests | FunctionTests, reply: str, limits: Limits, run: CommandRunner
) -> Grade:
    if len(reply) > _MAX_REPLY_CHARACTERS:
        return Grade(0.0, f"the reply has over {_MAX_REPLY_CHARACTERS:,} characters")
    if not (blocks := extract_code_blocks(reply, _LANGUAGES)):
        return Grade(0.0, "the reply has no code")
    limits = replace(limits, stack=limits.memory // 2)  # for recursion through C, as in `@cache`
    if isinstance(tests, ProgramTests):
        return _grade_program(tests, blocks, limits, run)
    return _grade_function(tests, blocks, limits, run)


def format_exceeded_limit(outcome: CommandResult, limits: Limits) -> str:
    if outcome.exceeded == "time":
        return f"timeout: it exceeded `time_limit` ({limits.seconds:g} s)"
    if outcome.exceeded == "memory":
        return f"it exceeded `memory_limit` ({limits.memory // MB} MB)"
    return outcome.cause


def _build_command(modules: tuple[str, ...], job: Any, limits: Limits, source: str = "") -> Command:
    files = (
        compile_scripts("code/guest", *modules)
        | {"job": marshal.dumps(job)}
        | build_package_files(source)
    )
    return Command(python("-S", f"{modules[0]}.pyc"), files, limits=limits)


def _grade_program(
    tests: ProgramTests, blocks: list[str], limits: Limits, run: CommandRunner
) -> Grade:
    source = extract_program(blocks)
    max_output_length = max(len(expected) for _, expected in tests.cases)
    limits = replace(limits, output=limits.output + max_output_length)
    imports = find_implicit_imports(source)
    command = _build_command(("code_runtime", "code_nodes"), imports, limits, source)
    files = {**command.files, "main.py": source.encode(errors="replace")}
    for number, (stdin, expected) in enumerate(tests.cases, 1):
        outcome = run(replace(command, files=files, stdin=stdin.encode(errors="replace")))
        if not outcome.succeeded:
            failure: str | None = format_exceeded_limit(outcome, limits)
        else:
            failure = find_output_difference(outcome.stdout, expected)
        if failure:
            test = f"test {number} of {len(tests.cases)}"
            return Grade(0.0, f"{test} failed on input {quote_value(stdin)}: {failure}")
    return Grade(1.0, f"the program passed {_format_test_count(len(tests.cases))}")


def _format_test_count(count: int) -> str:
    return f"all {count} tests" if count > 1 else "the test"


def find_output_difference(actual: str, expected: str) -> str | None:
    """Describes the first differing word, if any. Blank lines and extra whitespace are ignored."""
    lines = (filter(None, map(str.split, text.split("\n"))) for text in (actual, expected))
    for number, pair in enumerate(zip_longest(*lines, fillvalue=list[str]()), 1):
        actual_words, expected_words = pair
        if actual_words == expected_words:
            continue
        matches = enumerate(map(_are_words_equal, actual_words, expected_words, strict=False))
        index = next((i for i, is_equal in matches if not is_equal), min(map(len, pair)))
        if index < max(map(len, pair)):
            start = index if index > 10 else 0  # of a long line, show the part that differs
            actual_text, expected_text = (
                quote_value(" ".join(w[start:][:60])) if w[start:] else "nothing" for w in pair
            )
            column = f", word {start + 1}" if start else ""
            return f"expected {expected_text}, got {actual_text} (output line {number}{column})"
    return None


def _are_words_equal(actual: str, expected: str) -> bool:
    if actual == expected or not (_DECIMAL.fullmatch(expected) and _NUMBER.fullmatch(actual)):
        return actual == expected
    try:
        return math.isclose(float(actual), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False


def _grade_function(
    tests: FunctionTests, blocks: list[str], limits: Limits, run: CommandRunner
) -> Grade:
    other_blocks, main_candidates = extract_function(blocks, tests)
    source = "\n".join(blocks)
    tester_job = {
        "preamble": tests.test_preamble,
        "names": tests.names,
        "setup": tests.setup,
        "tests": tests.tests,
        "cases": tests.cases,
        "output_readings": tests.output_candidates,
        "oracle_arguments": tests.oracle_arguments,
    }
    solver_job = {
        "preamble": tests.reply_preamble,
        "other_blocks": other_blocks,
        "readings": main_candidates,
        "imports": find_implicit_imports(source) if tests.has_implicit_imports else {},
        "signature": tests.signature,
        "line_offset": tests.stub.count("\n") if len(main_candidates) > 1 else 0,
        "mutated_attributes": set(
            _MUTATED_ATTRIBUTE.findall("\n".join([tests.setup, *tests.tests]))
        ),
    }
    tester_modules = ("code_tester", "code_guards", "code_comparison", *_SHARED_MODULES)
    tester, solver = run.run_pair(
        _build_command(tester_modules, tester_job, limits),
        _build_command(("code_solver", "code_nodes", *_SHARED_MODULES), solver_job, limits, source),
    )
    report = tester.stdout.split("\n")[:-1]
    if not report and not tester.exceeded:
        raise GraderFault(f"the task's tests did not start: {tester.cause}")
    test_count = len(tests.cases or tests.tests)
    status, _, failure = (report or [""])[-1].partition(" ")
    if status == "passed" and tester.succeeded:
        names = ", ".join(map(quote_value, tests.names))
        return Grade(1.0, f"{names} passed {_format_test_count(test_count)}")
    if status == "disconnected" and not tester.exceeded:
        failure = f"the solution's process ended: {solver.cause}"
    elif status != "failed":
        failure = format_exceeded_limit(tester, limits)
    number = next((line[5:] for line in reversed(report) if line.startswith("test ")), None)
    if number is None:
        return Grade(0.0, failure)
    test = f"test {number} of {test_count}" if test_count > 1 else "the test"
    return Grade(0.0, f"{'the setup' if number == '0' else test} failed: {failure}")
