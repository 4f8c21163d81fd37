"""Runs a task's tests in their own sandbox, where no code of the reply runs.

It reports `ready`, then `test N` before each test, and last `passed` or `failed REASON`.
"""

from __future__ import annotations

import marshal
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pluton.envs.code.guest.code_comparison import are_equivalent
    from pluton.envs.code.guest.code_guards import GuardedPeer
    from pluton.envs.code.guest.code_runtime import (
        configure_interpreter,
        format_error,
        run_preamble,
    )
else:
    from code_comparison import are_equivalent
    from code_guards import GuardedPeer
    from code_runtime import configure_interpreter, format_error, run_preamble

_MAX_VALUE_CHARACTERS = 120


def _quote(text: str) -> str:
    return f"`{text[:_MAX_VALUE_CHARACTERS]}{'...' * (len(text) > _MAX_VALUE_CHARACTERS)}`"


def _format_value(value: Any) -> str:
    from reprlib import Repr  # unlike `repr`, it takes bounded time on a huge container

    sizes = ("tuple", "list", "dict", "set", "frozenset", "deque", "array")
    limits: dict[str, Any] = {f"max{name}": 12 for name in sizes}
    limits |= {f"max{name}": _MAX_VALUE_CHARACTERS for name in ("string", "long", "other")}
    return _quote(Repr(maxlevel=4, **limits).repr(value))


class Tester(GuardedPeer):
    def __init__(self, job: dict[str, Any]) -> None:
        self._report_descriptor = posix.dup(1)
        super().__init__({"__name__": "tests"}, job["names"])
        self._job = job
        self._last_results: list[Any] = []

    def report(self, line: str) -> None:
        posix.write(
            self._report_descriptor, f"{' '.join(line.splitlines())}\n".encode(errors="replace")
        )

    def abort(self, error: BaseException | str) -> NoReturn:
        if isinstance(error, EOFError | OSError):
            self.report("disconnected")
        elif isinstance(error, str):
            self.report(f"failed {error[:1000]}")
        else:
            self.report(f"failed the solution's result cannot be read: {format_error(error)}")
        posix._exit(1)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        request = ("call", function, arguments, tuple(keywords.items()))
        caller = sys._getframe(2).f_code
        names = (*caller.co_names, *caller.co_varnames, *caller.co_cellvars, *caller.co_freevars)
        updates_arguments = self._job["oracle_arguments"].isdisjoint(names)
        result = self.request(*request, updates_arguments=updates_arguments)
        self._last_results = [result]
        return result

    def invoke(self, proxy: Any, method: str, *arguments: Any) -> Any:
        """A context manager may not suppress an exception in a `with` block that has assertions."""
        result = super().invoke(proxy, method, *arguments)
        if method != "__exit__" or not result:
            return result
        frame = sys._getframe(2)
        header, *lines = self._get_lines(frame, frame.f_lineno) or ["assert"]
        for line in filter(str.strip, lines):
            if len(line) - len(line.lstrip()) <= len(header) - len(header.lstrip()):
                break
            header += line
        return "assert" not in header

    def _get_lines(self, frame: Any, first_line: int) -> list[str]:
        """Returns the source of the test that `frame` runs, from `first_line` on."""
        if not (filename := frame.f_code.co_filename).startswith("<test "):
            return []
        source = [self._job["setup"], *self._job["tests"]][int(filename[6:-1])]
        return source.replace("\r\n", "\n").replace("\r", "\n").split("\n")[first_line - 1 :]

    def run_tests(self) -> None:
        job = self._job
        run_preamble(job["preamble"], self.namespace)
        self.report("ready")
        try:
            solution = {name: self.request("find", name) for name in job["names"]}
            for name, value in solution.items():
                if isinstance(value, type) and issubclass(AssertionError, value):
                    self.abort(f"`{name}` would catch the tests' own assertions")
            if job["cases"]:
                return self._run_cases(*solution.values())
            self.namespace |= solution
            for index, source in enumerate([job["setup"], *job["tests"]]):
                self.report(f"test {index}")
                self._last_results = []
                exec(compile(source, f"<test {index}>", "exec", dont_inherit=True), self.namespace)
        except BaseException as error:
            self.abort(self._explain_failure(error))

    def _run_cases(self, function: Any) -> None:
        output_candidates = self._job["output_readings"]  # one of them must hold for every case
        for index, arguments in enumerate(self._job["cases"]):
            self.report(f"test {index + 1}")
            try:
                request = ("call", function, tuple(arguments), ())
                actual = self.request(*request, updates_arguments=False)
            except Exception as error:
                self.abort(f"{self._format_call(arguments)} raised {format_error(error)}")
            expected = output_candidates[0][index]
            output_candidates = [r for r in output_candidates if are_equivalent(actual, r[index])]
            if not output_candidates:
                values = f"expected {_format_value(expected)}, got {_format_value(actual)}"
                self.abort(f"{self._format_call(arguments)}: {values}")

    def _format_call(self, arguments: list[Any]) -> str:
        return _quote(f"{self._job['names'][0]}({repr(arguments)[1:-1]})")

    def _explain_failure(self, error: BaseException) -> str:
        trace, location = error.__traceback__, None
        while trace:
            if trace.tb_frame.f_code.co_filename.startswith("<test "):
                location = trace
            trace = trace.tb_next
        if not location:
            return format_error(error)
        line = self._get_lines(location.tb_frame, location.tb_lineno)[0]
        if not isinstance(error, AssertionError) or "_remote_message" in vars(error):
            return f"{_quote(line.strip())} raised {format_error(error)}"
        values = self._explain_comparison(line.strip(), location.tb_frame)
        return f"{_quote(line.strip())}{': ' if values else ''}{values}"

    def _explain_comparison(self, line: str, frame: Any) -> str:
        """Describes the operands of `assert A == B`, without calling the solution again."""
        import _ast

        names = frame.f_globals | dict(frame.f_locals)
        results = [_format_value(result) for result in self._last_results]

        def evaluate_operand(node: Any, may_call: bool) -> str | None:
            code = compile(_ast.Expression(node), "operand", "eval")
            uses_solution = any(id(names.get(n)) in self.import_indices for n in code.co_names)
            has_call = (
                code.co_names and b"(" in line.encode()[node.col_offset : node.end_col_offset]
            )
            if has_call and (uses_solution or not may_call):
                return None
            return _format_value(eval(code, names))

        try:
            test = compile(line, "line", "exec", _ast.PyCF_ONLY_AST).body[0].test  # type: ignore[attr-defined]
            if isinstance(test.ops[0], _ast.Eq | _ast.Is) and len(test.ops) == 1:
                actual, expected = (
                    evaluate_operand(test.left, False),
                    evaluate_operand(test.comparators[0], True),
                )
                if actual and expected:
                    return f"expected {expected}, got {actual}"
                if expected := expected or actual:
                    return f"expected {expected}, the last call returned {results[0]}"
        except Exception:
            pass  # the line is not a complete comparison
        return f"the last call returned {results[0]}" if results else ""


def main() -> None:
    configure_interpreter()
    with open("job", "rb") as file:  # noqa: PTH123
        tester = Tester(marshal.load(file))
    tester.run_tests()
    tester.report("passed")
    posix._exit(0)


if __name__ == "__main__":
    main()
