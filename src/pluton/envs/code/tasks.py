"""Parses the tests of a `code` task, from a row in any supported format."""

import ast
import builtins
import re
import sys
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from pluton.core.errors import UserError
from pluton.data.io.rows import format_row_keys
from pluton.envs.code import cases as code_cases
from pluton.envs.code.arguments import find_oracle_arguments
from pluton.envs.code.cases import decode_json
from pluton.envs.code.imports import find_star_imports, remove_star_imports

_METHOD_PREFIX = "Solution()."  # of LeetCodeDataset's `entry_point`
_CAPTURING_NODES = (ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_HUGE_INTEGER = re.compile(r"(?<![0-9])[0-9]{4000,}+")


@dataclass(frozen=True)
class ProgramTests:
    """Tests for a program that reads standard input and writes standard output."""

    cases: list[tuple[str, str]]


@dataclass(frozen=True)
class FunctionTests:
    """Tests for a reply that defines `names`. Either `tests` (Python source) or `cases` is set."""

    names: list[str]
    tests: list[str]
    setup: str = ""  # runs before the tests, and may use `names`
    test_preamble: str = ""  # runs before `setup`, and may not use `names`
    reply_preamble: str = ""
    stub: str = ""  # the start of the function, which a reply may continue
    example: str = ""  # for the prompt
    cases: list[list[Any]] = field(default_factory=list)  # the arguments of each call
    output_candidates: list[list[Any]] = field(default_factory=list)  # one must match every call
    signature: code_cases.Signature | None = None  # if `cases` need a conversion
    has_implicit_imports: bool = False
    oracle_arguments: set[str] = field(default_factory=set)  # updated only if the result is None


def parse_code_tests(task: dict[str, Any]) -> ProgramTests | FunctionTests:
    if get_nonempty_field(task, "test_list"):
        return _parse_mbpp_tests(task, "test_list")
    if get_nonempty_field(task, "entry_point") and get_nonempty_field(task, "test"):
        return _parse_humaneval_tests(task)
    for key in ("tests", "input_output", "verifier_metadata"):
        if raw_tests := decode_json(get_nonempty_field(task, key), key):
            if isinstance(raw_tests, dict) and key == "verifier_metadata":
                raw_tests = decode_json(raw_tests.get("unit_tests"), key)
            if isinstance(raw_tests, list) and all(isinstance(item, str) for item in raw_tests):
                return _parse_mbpp_tests(task, key)
            return _parse_io_cases(
                raw_tests,
                key,
                get_nonempty_field(task, "fn_name"),
                _get_string_field(task, "starter_code"),
            )
    raise UserError(
        "a code task needs `tests` with `inputs` and `outputs`, HumanEval's `test` and "
        f"`entry_point`, or MBPP's `test_list`. The row has {format_row_keys(task)}. "
        "If the columns have other names, map them with `fields`."
    )


def get_nonempty_field(task: dict[str, Any], key: str) -> Any:
    """Returns `task[key]`, or None if it is absent, NaN, an empty string or "[]"."""
    value = task.get(key)
    return None if value in ("", "[]") or value != value else value


def _get_string_field(task: dict[str, Any], key: str) -> str:
    if not isinstance(value := get_nonempty_field(task, key) or "", str):
        raise UserError(f"`{key}` must be a string, not {type(value).__name__}.")
    return value


def _get_string_list(task: dict[str, Any], key: str) -> list[str]:
    items = decode_json(get_nonempty_field(task, key), key) or []
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise UserError(f"`{key}` must be a list of strings.")
    return items


def _parse_io_cases(
    tests: Any, key: str, name: Any, starter_code: str
) -> ProgramTests | FunctionTests:
    parts = tests if isinstance(tests, dict) else {}
    if isinstance(tests, list) and all(
        isinstance(test, dict) and {"input", "output"} <= test.keys() for test in tests
    ):
        parts = {f"{side}s": [test[side] for test in tests] for side in ("input", "output")}
        if not name and any(test.get("testtype") == "functional" for test in tests):
            raise UserError(f"`{key}` are for a function, so the row needs its `fn_name`.")
    inputs, outputs = (decode_json(parts.get(name), name) for name in ("inputs", "outputs"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise UserError(f"`{key}` needs `inputs` and `outputs`, as non-empty lists.")
    if len(inputs) != len(outputs):
        raise UserError(f"`{key}` has {len(inputs)} `inputs` but {len(outputs)} `outputs`.")
    if not (name := get_nonempty_field(parts, "fn_name") or name):
        cases = list(
            zip(map(_format_stdio_text, inputs), map(_format_stdio_text, outputs), strict=True)
        )
        if not any(output.strip() for _, output in cases):
            raise UserError("all `outputs` are empty, so a program that does nothing would pass.")
        return ProgramTests(cases)
    is_apps = False
    if all(isinstance(item, str) for item in inputs):
        lines = (filter(str.strip, item.split("\n")) for item in inputs)
        inputs = [[decode_json(line, "inputs") for line in item] for item in lines]
        outputs = [decode_json(item, "outputs") for item in outputs]
    elif is_apps := key == "input_output":
        inputs, outputs = code_cases.normalize_apps_cases([inputs, outputs])
    if not str(name).isidentifier() or not all(isinstance(item, list) for item in inputs):
        raise UserError(
            f"`fn_name` ({name!r}) must be an identifier, and each of `inputs` must be a list of "
            "arguments, or a string with one JSON line per argument."
        )
    signature = code_cases.parse_signature(starter_code, name)
    output_candidates = (
        code_cases.list_output_candidates(outputs, signature) if is_apps else [outputs]
    )
    return FunctionTests(
        [name],
        [],
        cases=inputs,
        output_candidates=output_candidates,
        signature=code_cases.select_conversions(signature, outputs),
        has_implicit_imports=True,
    )


def _format_stdio_text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise UserError(
            "without `fn_name`, each of `inputs` and `outputs` must be a string or a list of lines."
        )
    text = "\n".join(map(str, lines)).replace("\r\n", "\n")
    return text if text.endswith("\n") or not text else f"{text}\n"


def _parse_python(source: str, key: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # for invalid escapes such as "\d"
            return ast.parse(_HUGE_INTEGER.sub("1", source))  # only the sandbox may parse these
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"`{key}` is not valid Python: {error}.") from None


def _parse_test_nodes(source: str, key: str) -> list[ast.AST]:
    """Returns the AST nodes of test-side code, which may import only the standard library."""
    nodes = list(ast.walk(_parse_python(source, key)))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    for module in modules:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise UserError(
                f"`{key}` imports `{module}`, but tests have only the standard library."
            )
    return nodes


def _get_defined_names(nodes: list[Any]) -> set[str]:
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def is_leetcode_dataset_row(task: dict[str, Any]) -> bool:
    """Detects a LeetCodeDataset row, whose `prompt` holds imports and helpers, not a question."""
    is_method = _get_string_field(task, "entry_point").startswith(_METHOD_PREFIX)
    return is_method and bool(re.match(r"\s*(?:import|from) \w", str(task.get("prompt"))))


def _parse_humaneval_tests(task: dict[str, Any]) -> FunctionTests:
    entry_point, stub, test = (
        _get_string_field(task, key) for key in ("entry_point", "prompt", "test")
    )
    if not (name := entry_point.removeprefix(_METHOD_PREFIX)).isidentifier():
        raise UserError(f"`entry_point` must be the name of a function, not {entry_point!r}.")
    if "check" not in _get_defined_names(nodes := _parse_test_nodes(test, "test")):
        raise UserError("`test` must define `check(candidate)`.")
    check = next(node for node in nodes if getattr(node, "name", None) == "check")
    aliases = {name, *(arg.arg for arg in getattr(getattr(check, "args", None), "args", ()))}
    tests = FunctionTests(
        [name],
        [f"{test}\ncheck({name})"],
        has_implicit_imports=name != entry_point or bool(get_nonempty_field(task, "starter_code")),
        oracle_arguments=find_oracle_arguments(nodes, aliases),
    )
    if is_leetcode_dataset_row(task):
        stub = re.sub(r"^from sortedcontainers import .*", "", stub, flags=re.M)
        _parse_test_nodes(stub, "prompt")
        # The reply gets these imports implicitly, where they cannot shadow anything.
        return replace(tests, test_preamble=stub, reply_preamble=remove_star_imports(stub))
    stub = f"{stub.rstrip()}\n"
    completed_stub = f"{stub}    pass\n" if stub.endswith(":\n") else stub
    try:
        is_stub = name in _get_defined_names(_parse_python(completed_stub, "prompt").body)
    except UserError:
        is_stub = False  # the prompt is prose
    if not is_stub:
        return tests
    _parse_test_nodes(completed_stub, "prompt")
    # The tests use the prompt's helpers, not the reply's redefinitions of them.
    return replace(tests, test_preamble=completed_stub, reply_preamble=completed_stub, stub=stub)


def _append_test_calls(test: str, used_names: set[str], key: str) -> str:
    """Appends calls to pytest-style test functions, which would otherwise never run."""
    for node in _parse_python(test, key).body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        is_test = node.name.lower().startswith("test")
        is_uncalled = node.name not in used_names and (is_test or "assert" in ast.unparse(node))
        has_no_parameters = isinstance(node, ast.FunctionDef) and not ast.unparse(node.args)
        if has_no_parameters and (is_test or is_uncalled):
            test += f"\n{node.name}()"
        elif is_uncalled:
            raise UserError(f"`{key}` defines `{node.name}` but never runs it. Add a call.")
    return test


def _parse_mbpp_tests(task: dict[str, Any], key: str) -> FunctionTests:
    tests = _get_string_list(task, key)
    imports, setup = (
        "\n".join(_get_string_list(task, "test_imports")),
        _get_string_field(task, "test_setup_code"),
    )
    nodes = _parse_test_nodes(imports, "test_imports") + _parse_test_nodes(setup, "test_setup_code")
    nodes += [node for test in tests for node in _parse_test_nodes(test, key)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound_names = {
        node.id for node in names if not isinstance(node.ctx, ast.Load)
    } | _get_defined_names(nodes)
    bound_names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound_names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound_names |= {node.name or "" for node in nodes if isinstance(node, _CAPTURING_NODES)}
    free_names = {node.id for node in names} - bound_names
    called_names = {getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call)}
    # A reply must not be able to redefine the `math` or `set` that a test uses.
    modules = (free_names - called_names) & sys.stdlib_module_names
    star_imported = free_names & find_star_imports("\n".join([imports, setup, *tests]))
    required_names = free_names - modules - star_imported - set(vars(builtins))
    # The exception is a task to write a function named like a builtin or a star import.
    references = "\n".join(str(task.get(k)) for k in ("code", "solution", "starter_code"))
    defined_names = {name for name in free_names if f"def {name}(" in references}
    required_names = required_names | (defined_names & star_imported) or defined_names
    if not required_names:
        question = " ".join(str(task.get(k)) for k in ("prompt", "text", "question"))
        required_names = star_imported & called_names
        required_names = (
            required_names
            if len(required_names) == 1
            else required_names & set(re.findall(r"\w+", question))
        )
    if not required_names or not any(isinstance(node, ast.Assert) for node in nodes):
        raise UserError(f"`{key}` must `assert` on a function that the reply defines.")
    used_names = {node.id for node in names}
    tests = [_append_test_calls(test, used_names, key) for test in tests]
    preamble = "\n".join([imports, *(f"import {module}" for module in sorted(modules))])
    example = "\n".join(filter(None, [setup.strip(), tests[0]]))
    return FunctionTests(
        sorted(required_names),
        tests,
        setup,
        preamble,
        imports,
        example=example,
        has_implicit_imports="Solution" in required_names
        or bool(get_nonempty_field(task, "starter_code")),
        oracle_arguments=find_oracle_arguments(nodes, required_names),
    )
