"""Output redirection and signal handling that all commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import typer

from pluton.core.interrupt import Interrupted


@contextmanager
def command_context(resume_hint: str = "") -> Iterator[None]:
    """Redirects stdout, such as a reward function's prints, and maps signals to exit statuses."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Interrupted as stop:
        print(f"Stopped by {stop}. {resume_hint}", file=sys.stderr)
        raise typer.Exit(stop.exit_status) from None
