"""Refreshes the report in a background thread during a run."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pluton.core.console import log_info
from pluton.core.errors import format_error
from pluton.reporting.page import ReportPage
from pluton.reporting.reader import read_file_stamp
from pluton.runner.records import RUN_FILE

_MIN_REFRESH_SECONDS, _MAX_REFRESH_SECONDS = 5.0, 60.0
_WAIT_PER_CPU_SECOND = 200  # rendering competes with training for the GIL


@contextmanager
def run_live_report(run_directory: Path) -> Iterator[None]:
    """Writes nothing until the run writes run.json, which it does after its preflight checks."""
    page, initial_stamp, stop_event = (
        ReportPage(run_directory),
        read_file_stamp(run_directory / RUN_FILE),
        threading.Event(),
    )
    logged_errors: set[str] = set()

    def write_report(is_running: bool = False, error: str = "") -> None:
        try:
            if read_file_stamp(run_directory / RUN_FILE) != initial_stamp:
                page.write(is_running, error)
        except Exception as failure:  # a report error must not fail the run
            if (cause := format_error(failure)) not in logged_errors:
                logged_errors.add(cause)
                log_info(f"{page.path} could not be written (the run continues): {cause}")

    def refresh_periodically() -> None:
        wait_seconds = _MIN_REFRESH_SECONDS
        while not stop_event.wait(wait_seconds):
            started = time.thread_time()
            write_report(is_running=True)
            throttled_seconds = _WAIT_PER_CPU_SECOND * (time.thread_time() - started)
            wait_seconds = min(max(throttled_seconds, _MIN_REFRESH_SECONDS), _MAX_REFRESH_SECONDS)

    thread = threading.Thread(target=refresh_periodically, name="report", daemon=True)
    thread.start()
    error = ""
    try:
        yield
    except BaseException as exception:
        error = f"{type(exception).__name__}: {exception}".removesuffix(": ")
        raise
    finally:
        stop_event.set()
        thread.join()
        write_report(error=error)
