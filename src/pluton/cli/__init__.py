"""The `pluton` command: it turns arguments into calls, and errors into messages."""

import io
import os
import sys

from pluton.cli.app import app
from pluton.core import interrupt
from pluton.core.errors import RunError, UserError
from pluton.core.process import configure_process


def main() -> None:
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines are UTF-8 in any locale
    try:
        with interrupt.raise_on_signal():
            app(prog_name="pluton")
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.unraisablehook = lambda _: None  # closing a file whose write failed raises again
        sys.exit(2 if isinstance(error, UserError) else 1)
