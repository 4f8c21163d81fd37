"""Runs in the solution's sandbox: loads the reply's code, and serves the tests' requests.

The reply may change anything in this process, so the tester trusts nothing that it sends.
"""

from __future__ import annotations

import _operator
import marshal
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, NoReturn

    from pluton.envs.code.guest import code_peer, code_runtime
    from pluton.envs.code.guest.code_channel import Memo
else:
    import code_peer
    import code_runtime
    from code_channel import Memo


def _get_attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}


def _has_default_equality(value: Any) -> bool:
    return not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def _build_decoy(value: Any) -> Any:
    """Returns an object that no meaningful `__eq__` considers equal to `value`."""
    try:
        decoy = object.__new__(type(value))
    except TypeError:
        return object()
    for name in (names := _get_attributes(value)):
        object.__setattr__(decoy, name, object())
    # Instances without attributes are all alike.
    return decoy if names or _has_default_equality(value) else object()


def _convert_object(value: Any, plain_type: Any) -> tuple[Any, ...]:
    """Returns the plain value that `value` equals, such as a UserList's list, if there is one."""

    def is_equal(build_candidate: Any) -> bool:
        try:
            candidates.append(build_candidate())
            return bool(value == candidates[-1])
        except Exception:
            return False

    candidates: list[Any] = []
    if plain_type is None or _has_default_equality(value) or is_equal(object):
        return ()
    is_iterator = hasattr(value, "__next__")
    builders = [] if is_iterator else [lambda: plain_type(value)]
    builders += [lambda item=item: item for item in _get_attributes(value).values()]
    return (candidates[-1],) if any(map(is_equal, builders)) else ()


class Solver(code_peer.Peer):
    def __init__(self, job: dict[str, Any]) -> None:
        module = sys.modules["solution"] = type(sys)("solution")
        super().__init__(vars(module))
        self._job = job
        self._load_error = ""
        self._main_names: tuple[str, ...] = ()
        self._preamble_values: dict[str, Any] = {}

    def abort(self, error: BaseException | str) -> NoReturn:
        try:
            reason = error if isinstance(error, str) else code_runtime.format_error(error)
            self.send("abort", (reason, ()), Memo())
        finally:
            posix._exit(0)  # also ends the threads that the reply has started

    def _execute(self, code: CodeType) -> None:
        code_runtime.add_implicit_imports(code, self._job["imports"])
        exec(code, self.namespace)

    def _run_definitions(self, source: str, after_line: int = 0) -> None:
        """Runs only imports and definitions, since `source` may also hold examples and drafts."""
        import ast
        from contextlib import suppress

        kinds = (
            ast.Import,
            ast.ImportFrom,
            ast.FunctionDef,
            ast.ClassDef,
            ast.Assign,
            ast.AnnAssign,
        )
        with suppress(SyntaxError, ValueError):
            for node in ast.parse(source).body:
                if isinstance(node, kinds) and node.lineno > after_line:
                    with suppress(Exception):
                        self._execute(_compile_reply(ast.Module([node], [])))

    def load_reply(self) -> None:
        code_runtime.run_preamble(self._job["preamble"], self.namespace)
        self._preamble_values = dict(self.namespace)
        for source in self._job["other_blocks"]:
            self._run_definitions(source)
        code_runtime.line_offset = self._job["line_offset"]
        errors = []
        for source in self._job["readings"]:
            try:
                code = _compile_reply(source)
                break
            except SyntaxError as error:
                errors.append(error)
        else:
            # The candidate that parsed furthest has the intended indentation.
            raise max(errors, key=lambda error: (error.lineno or 0, "indent" not in error.msg))
        self._main_names = code.co_names
        try:
            self._execute(code)
        except (Exception, SystemExit) as error:
            # A usage example may read unavailable input, or run its own tests.
            is_exit = isinstance(error, SystemExit) and "unittest.main(" not in source
            if is_exit or isinstance(error, ImportError):
                raise
            self._load_error = f", after {code_runtime.format_error(error)}"
            trace: Any = error.__traceback__
            while trace.tb_next and trace.tb_frame.f_code is not code:
                trace = trace.tb_next
            self._run_definitions(source, trace.tb_lineno)

    def _find_definition(self, name: str) -> Any:
        """Prefers a method of `Solution`, unless the main block defines only the function."""
        value, solution_class = self.namespace.get(name), self.namespace.get("Solution")
        is_function = name in self._main_names and "Solution" not in self._main_names
        if solution_class and hasattr(solution_class, name) and not is_function:
            value = getattr(solution_class(), name)
        elif name not in self.namespace and name in ("ListNode", "TreeNode"):
            value = getattr(__import__("code_nodes"), name)
        elif name not in self.namespace or (
            name not in self._main_names and value is self._preamble_values.get(name, self)
        ):
            self.abort(f"the code does not define `{name}`{self._load_error}")
        if signature := self._job["signature"]:
            return __import__("code_nodes").wrap_function(value, *signature)
        return value

    def run_action(self, action: str, target: Any, *arguments: Any) -> Any:
        try:
            match action:
                case "find":
                    return self._find_definition(target)
                case "compare":
                    operator = getattr(_operator, arguments[1].strip("_"))
                    return bool(operator(target, arguments[0]))
                case "await":
                    return __import__("asyncio").run(target)
                case "getattr" if arguments[0] in self._job["mutated_attributes"]:
                    value = getattr(target, arguments[0])
                    is_container = hasattr(value, "clear")
                    return code_peer.Reference(value) if is_container else value
                case "convert":
                    return _convert_object(target, *arguments)
                case "build_decoy":
                    return _build_decoy(target)
            return super().run_action(action, target, *arguments)
        except Exception as error:
            vars(error)["_reply_line"] = code_runtime.find_reply_line(error)
            raise


def _compile_reply(source: Any) -> CodeType:
    code: CodeType = compile(source, code_runtime.REPLY_FILE, "exec", dont_inherit=True)
    return code


def main() -> None:
    code_runtime.configure_interpreter()
    with open("job", "rb") as file:  # noqa: PTH123
        solver = Solver(marshal.load(file))
    try:
        try:
            solver.load_reply()
        finally:
            action = solver.receive_header()  # a load error is sent as the first response
        while True:
            solver.serve_request(action)
            action = solver.receive_header()
    except BaseException as error:
        solver.abort(error)


if __name__ == "__main__":
    main()
