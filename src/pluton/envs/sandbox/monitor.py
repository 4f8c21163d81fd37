"""Runs commands to completion, and enforces their limits from outside the sandbox."""

import os
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pluton.core.errors import GraderFault
from pluton.envs.sandbox.bubblewrap import START_MARKER, WRITABLE_DIRECTORIES, CommandSandbox
from pluton.envs.sandbox.commands import Command, CommandResult, Limit

# Count polls, not wall time, which keeps advancing while Pluton is suspended.
_POLL_SECONDS = 0.05
_IDLE_GRACE_SECONDS = 1.0  # seconds that a command may sleep beyond its limit
_MAX_STDERR_BYTES = 2**16
_BYTES_PER_FILE = 1024  # kernel memory used by even an empty file


class SandboxTimeout(GraderFault):
    """A command exceeded `timeout` in wall time."""


@dataclass
class _ResourceUsage:
    seconds: float = 0
    memory: int = 0
    is_busy: bool = False


def _measure_usage(sandbox: CommandSandbox) -> _ResourceUsage:
    usage, init_directory = _ResourceUsage(), Path(f"/proc/{sandbox.init_pid}")
    processes = [init_directory]
    with suppress(OSError):  # the sandbox may exit at any moment
        for directory in WRITABLE_DIRECTORIES:
            disk = os.statvfs(f"{init_directory}/root{directory}")
            usage.memory += (disk.f_files - disk.f_ffree) * _BYTES_PER_FILE
        processes += [
            path for path in (init_directory / "root/proc").iterdir() if path.name.isdecimal()
        ]
    for process in processes:
        with suppress(OSError, IndexError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            usage.seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            usage.memory += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
            usage.is_busy |= fields[0] in (b"R", b"D")
    return usage


class _CommandMonitor:
    def __init__(
        self, sandboxes: Sequence[CommandSandbox], timeout: float, cancelled: threading.Event
    ) -> None:
        self._sandboxes, self._timeout, self._cancelled = sandboxes, timeout, cancelled
        self._outputs = {sandbox: (bytearray(), bytearray()) for sandbox in sandboxes}
        self._cpu_seconds = self._idle_seconds = self._elapsed_seconds = 0.0
        self._exceeded: Limit | None = None

    def wait_for_results(self) -> list[CommandResult]:
        with selectors.PollSelector() as pipes:
            for sandbox, (stdout, stderr) in self._outputs.items():
                assert sandbox.process.stdout and sandbox.process.stderr
                pipes.register(sandbox.process.stdout, selectors.EVENT_READ, (sandbox, stdout))
                pipes.register(sandbox.process.stderr, selectors.EVENT_READ, (sandbox, stderr))
            next_poll_time = time.monotonic() + _POLL_SECONDS
            while pipes.get_map():  # bwrap holds them open until it returns
                for key, _ in pipes.select(next_poll_time - time.monotonic()):
                    if chunk := os.read(key.fd, 2**16):
                        self._append_output(chunk, *key.data)
                    else:
                        pipes.unregister(key.fileobj)
                if time.monotonic() >= next_poll_time:
                    self._enforce_limits()
                    next_poll_time = time.monotonic() + _POLL_SECONDS
        return [self._collect_result(sandbox) for sandbox in self._sandboxes]

    def _append_output(self, chunk: bytes, sandbox: CommandSandbox, buffer: bytearray) -> None:
        buffer += chunk
        if buffer is not self._outputs[sandbox][0]:
            del buffer[:-_MAX_STDERR_BYTES]
        elif len(buffer) > (max_bytes := len(START_MARKER) + sandbox.limits.output):
            del buffer[max_bytes:]
            self._stop("output")

    def _enforce_limits(self) -> None:
        self._elapsed_seconds += _POLL_SECONDS
        if self._cancelled.is_set():
            raise GraderFault("grading was cancelled")
        if self._elapsed_seconds > self._timeout:
            raise SandboxTimeout(f"the sandbox took over {self._timeout:g} seconds (`timeout`)")
        running = [sandbox for sandbox in self._sandboxes if sandbox.process.poll() is None]
        # Until a sandbox has started, its /proc is still the host's.
        if not all(self._outputs[sandbox][0] for sandbox in running):
            return
        usages = {sandbox: _measure_usage(sandbox) for sandbox in running}
        seconds = sum(usage.seconds for usage in usages.values())
        # Waiting for a CPU is not idle time, so host load does not change a result.
        if seconds == self._cpu_seconds and not any(usage.is_busy for usage in usages.values()):
            self._idle_seconds += _POLL_SECONDS
        self._cpu_seconds = seconds
        for sandbox, usage in usages.items():
            if (
                max(usage.seconds, self._idle_seconds - _IDLE_GRACE_SECONDS)
                > sandbox.limits.seconds
            ):
                self._stop("time")
            elif usage.memory > sandbox.limits.memory:
                self._stop("memory")

    def _stop(self, limit: Limit) -> None:
        self._exceeded = self._exceeded or limit
        for sandbox in self._sandboxes:
            sandbox.kill()

    def _collect_result(self, sandbox: CommandSandbox) -> CommandResult:
        stdout, stderr = (output.decode(errors="replace") for output in self._outputs[sandbox])
        status = sandbox.process.wait()
        if status < 0 or not stdout.startswith(START_MARKER):  # nothing inside can cause either
            raise GraderFault(
                f"the sandbox failed: {CommandResult(status, '', stderr, None).cause}"
            )
        return CommandResult(status, stdout.removeprefix(START_MARKER), stderr, self._exceeded)


def run_monitored(
    commands: Sequence[Command], timeout: float, cancelled: threading.Event
) -> list[CommandResult]:
    """Runs one command, or two whose standard inputs are the ends of one socket pair."""
    try:
        with ExitStack() as stack:
            if len(commands) == 1:
                sandboxes = [stack.enter_context(closing(CommandSandbox(commands[0])))]
            else:
                ends = socket.socketpair()
                with ends[0], ends[1]:
                    sandboxes = [
                        stack.enter_context(closing(CommandSandbox(command, end.fileno())))
                        for command, end in zip(commands, ends, strict=True)
                    ]
            return _CommandMonitor(sandboxes, timeout, cancelled).wait_for_results()
    except OSError as error:
        raise GraderFault(f"the sandbox failed: {error}") from None
