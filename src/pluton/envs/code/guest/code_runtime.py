"""Sets up the interpreter as contest sites do. As a script in a sandbox, it runs main.py."""

from __future__ import annotations

import _thread
import builtins
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

REPLY_FILE = "main.py"
PACKAGES_FILE = "packages.zip"
_RECURSION_LIMIT = 500_000
_THREAD_STACK_BYTES = 8 * 2**20  # the default is the main thread's, which is far larger
_MAX_MESSAGE_CHARACTERS = 200

line_offset = 0  # the number of lines of the prompt that precede the reply's code


def configure_interpreter() -> None:
    sys.path.append(f"{sys.path[0]}/{PACKAGES_FILE}")
    sys.setrecursionlimit(_RECURSION_LIMIT)
    sys.set_int_max_str_digits(0)
    _thread.stack_size(_THREAD_STACK_BYTES)


def run_preamble(source: str, namespace: dict[str, Any]) -> None:
    """Its star imports do not shadow builtins: `from math import *` leaves `pow` alone."""
    exec(compile(source, "prompt", "exec", dont_inherit=True), namespace)
    for name in namespace.keys() & vars(builtins).keys() if "*" in source else ():
        module = getattr(namespace[name], "__module__", None) or ""
        if f"from {module.lstrip('_')} import *" in source:
            del namespace[name]


def add_implicit_imports(code: CodeType, imports: dict[str, tuple[str, str]]) -> None:
    """Imports the names of `imports` that `code` uses. As builtins, they shadow no definition."""
    pending = [code] if imports else []
    while pending:
        code = pending.pop()
        for name in imports.keys() & code.co_names:
            module, attribute = imports.pop(name)
            value = __import__(module)
            setattr(builtins, name, getattr(value, attribute) if attribute else value)
        # Annotations are evaluated lazily, so `typing` is not imported for them.
        nested = [constant for constant in code.co_consts if type(constant) is type(code)]
        pending += [inner for inner in nested if inner.co_name != "__annotate__"]


def find_reply_line(error: BaseException) -> int | None:
    trace, line_number = error.__traceback__, 0
    if isinstance(error, SyntaxError) and error.filename == REPLY_FILE:
        trace, line_number = None, error.lineno or 0
    while trace:
        if trace.tb_frame.f_code.co_filename == REPLY_FILE:
            line_number = trace.tb_lineno
        trace = trace.tb_next
    return line_number - line_offset if line_number > line_offset else None


def format_error(error: BaseException) -> str:
    """Formats the type, the message and the line of the reply's code."""
    message = vars(error).get("_remote_message") or getattr(error, "msg", None) or error
    text = " ".join(str(message)[:_MAX_MESSAGE_CHARACTERS].split())
    line_number = vars(error).get("_reply_line") or find_reply_line(error)
    location = f" (line {line_number})" if line_number else ""
    return f"{type(error).__name__}{': ' if text else ''}{text}{location}"


def run_program() -> None:
    configure_interpreter()
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site` is not imported
    with open("job", "rb") as job, open(REPLY_FILE, "rb") as file:  # noqa: PTH123
        imports, source = marshal.load(job), file.read()
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = sys.argv[0] = REPLY_FILE
    try:
        code = compile(source, REPLY_FILE, "exec", dont_inherit=True)
        add_implicit_imports(code, imports)
        exec(code, vars(module))
    except Exception as error:
        sys.exit(f"\n{format_error(error)}")


if __name__ == "__main__":
    run_program()
