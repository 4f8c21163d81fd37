"""The entry point of a `WorkerPool` process. It imports little, so that it starts quickly."""

import fcntl
import os
import signal
import sys
from collections.abc import Callable
from functools import cache
from inspect import isawaitable
from multiprocessing.connection import Connection
from typing import Any

from pluton.core.errors import GraderFault, UserError, format_error


def _exit_with_parent() -> None:
    """Makes the kernel send SIGIO to this process group when stdin closes, as the parent dies.

    A watcher thread could not run while C code holds the GIL.
    """
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def _call_with_status(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    try:
        result = function(*arguments)
        return "done", _get_event_loop().run_until_complete(result) if isawaitable(
            result
        ) else result
    except UserError as error:
        return "user_error", str(error)
    except GraderFault as error:
        return "outage", str(error)
    except BaseException as error:
        return "failed", format_error(error)
    finally:
        sys.stdout.flush()


@cache
def _get_event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def _serve_calls(connection: Connection) -> None:
    sys.path += [directory for directory in connection.recv() if directory not in sys.path]
    factory, cpu_seconds = connection.recv()
    _, instance = response = _call_with_status(factory)
    is_created = response[0] == "done"
    if response[0] == "failed":
        response = "outage", instance  # no call caused it
    connection.send("ready")
    while True:
        method, arguments = connection.recv()
        if is_created:
            # The unhandled SIGPROF terminates the process even inside C code.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds or 0)
            response = _call_with_status(getattr(instance, method), *arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
        try:
            connection.send(response)
        except Exception as error:
            connection.send(("failed", f"its result cannot be pickled: {error}"))


if __name__ == "__main__":
    _exit_with_parent()
    try:
        _serve_calls(Connection(int(sys.argv[1])))
    except EOFError, ConnectionError:
        os.killpg(0, signal.SIGKILL)
