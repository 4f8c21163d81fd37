"""Runs benchmark subprocesses, and measures their time and their process tree's peak memory."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Metrics = dict[str, Any]

BIN = Path(sys.executable).parent
# Without an installed package, as on an offline GPU machine, the launcher is on PATH.
PLUTON = Path(shutil.which("pluton", path=BIN) or shutil.which("pluton") or BIN / "pluton")
# Keeps network requests out of the measured startup time.
_OFFLINE_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 1.0  # memory polling interval, in seconds


class MonitoredProcess:
    """A subprocess that writes its output to `log`, and is killed after `timeout` seconds."""

    def __init__(
        self,
        command: Sequence[Any],
        log: Path,
        timeout: float = float("inf"),
        cores: int | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        argv, self._log, self._peak_bytes = list(map(str, command)), log, 0
        environment = os.environ | _OFFLINE_VARIABLES | (variables or {})
        if cores:
            cpu_list = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
            argv = ["taskset", "--cpu-list", cpu_list, *argv]
            environment["OMP_NUM_THREADS"] = str(cores)
        self._start_time = time.perf_counter()
        with log.open("w") as log_file:
            print(*argv, file=log_file, flush=True)
            self._popen = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=environment,
            )
        self.process, self.exit_event = psutil.Process(self._popen.pid), threading.Event()
        self._has_timed_out = False
        threading.Thread(target=self._monitor_process, args=[timeout], daemon=True).start()
        threading.Thread(target=self._reap_process, daemon=True).start()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def _list_process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def _monitor_process(self, timeout: float) -> None:
        while not self.exit_event.wait(
            min(_MAX_POLL_SECONDS, _MIN_POLL_SECONDS + self.elapsed_seconds / 10)
        ):
            with suppress(psutil.NoSuchProcess):
                rss_bytes = sum(process.memory_info().rss for process in self._list_process_tree())
                self._peak_bytes = max(self._peak_bytes, rss_bytes)
            if self.elapsed_seconds > timeout:
                self._has_timed_out = True
                self.kill()

    def _reap_process(self) -> None:
        _, status, usage = os.wait4(self._popen.pid, 0)
        self._seconds, self._popen.returncode = (
            self.elapsed_seconds,
            os.waitstatus_to_exitcode(status),
        )
        self._cpu_seconds = usage.ru_utime + usage.ru_stime
        # ru_maxrss catches every spike, but covers one process and starts at the parent's value.
        if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss * 1024)
        self.exit_event.set()

    def kill(self) -> None:
        for process in self._list_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.exit_event.wait()

    def build_error(self) -> RuntimeError:
        log_tail = self._log.read_text(errors="replace")[-3000:].strip()
        outcome = "timed out" if self._has_timed_out else f"exited with {self._popen.returncode}"
        return RuntimeError(f"The process {outcome}:\n{log_tail}")

    def get_metrics(self) -> Metrics:
        """If `cpu_seconds` is far below cores times wall time, the machine was busy."""
        seconds = {"whole_seconds": self._seconds, "cpu_seconds": self._cpu_seconds}
        return seconds | {"peak_gib": self._peak_bytes / 2**30}

    def wait(self) -> None:
        try:
            self.exit_event.wait()
        finally:
            self.kill()
        if self._popen.returncode:
            raise self.build_error()


def run_command(argv: Sequence[Any], log: Path, **options: Any) -> Metrics:
    """Reports the process's wall time as `seconds`, which the caller may override."""
    monitored = MonitoredProcess(argv, log, **options)
    monitored.wait()
    metrics = monitored.get_metrics()
    return metrics | {"seconds": metrics["whole_seconds"], "work": 1}


def run_in_subprocess(
    function: Callable[..., Metrics] | str, arguments: dict[str, Any], log: Path, **options: Any
) -> Metrics:
    """Calls `function` in a subprocess and adds its metrics. Paths are passed as strings."""
    if not isinstance(function, str):
        function = f"{function.__module__}:{function.__name__}"
    call_file = log.with_suffix(".call")
    call_file.write_text(json.dumps([function, arguments], default=str))
    metrics = run_command(
        [sys.executable, "-m", "benchmarks.common.worker", call_file], log, **options
    )
    return metrics | json.loads(call_file.with_suffix(".result").read_text())


@contextmanager
def start_server(
    argv: Sequence[Any], log: Path, **options: Any
) -> Iterator[tuple[int, MonitoredProcess]]:
    """Starts a server, and yields its port and process once /health responds."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    server = MonitoredProcess([*argv, "--host", "127.0.0.1", "--port", port], log, **options)
    try:
        while not server.exit_event.wait(0.05):
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
        else:
            raise server.build_error()
        yield port, server
    finally:
        server.kill()


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result
