import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from pluton.core.errors import GraderFault
from pluton.core.messages import Message, ToolCall
from pluton.envs.sandbox import Description, Limits, Machine, Wrecked
from pluton.envs.sandbox.commands import MB
from pluton.envs.sandboxed_episode import Tool, dispatch_tool_calls, truncate_middle
from tests.helpers.sandbox import sandbox  # noqa: F401

LIMITS = Limits(10, 200 * MB, 16, 4 * MB, 10_000)
IMAGE = os.environ.get("PLUTON_TEST_IMAGE")  # a local Podman image with a shell and coreutils


@pytest.fixture(params=[None, *filter(None, [IMAGE])])
def start_sandbox(request):
    """Returns a factory of sandboxes with synchronous methods."""

    class BlockingMachine:
        def __init__(self, **arguments):
            description = replace(Description(limits=LIMITS, image=request.param), **arguments)
            self.machine = runner.run(Machine.start(description))
            machines.append(self)

        def __getattr__(self, name):
            return lambda *arguments, **kwargs: runner.run(
                getattr(self.machine, name)(*arguments, **kwargs)
            )

    machines = []
    with asyncio.Runner() as runner:
        yield BlockingMachine
        for machine in machines:
            machine.close()


def is_alive(marker):
    process_list = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    return f"sleep {marker}" in process_list.splitlines()


def wait_until(condition):
    return any(condition() or time.sleep(0.02) for _ in range(500))


def test_state_is_per_episode_and_host_workspace_is_unchanged(start_sandbox, tmp_path):
    (tmp_path / "a.txt").write_text("old")
    first, second = (
        start_sandbox(workspace=tmp_path, workdir="/app"),
        start_sandbox(workspace=tmp_path),
    )
    assert (
        first.run("cat a.txt -; pwd; echo new > a.txt; touch /tmp/x", b"!").stdout == "old!/app\n"
    )
    assert first.read("a.txt") == b"new\n"
    assert second.run("cat a.txt; ls /tmp").stdout == "old" == (tmp_path / "a.txt").read_text()


def test_sandbox_sees_only_configured_mounts_and_variables(start_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_ONLY", "1")
    (mounted := tmp_path / "shown").mkdir(0o777)
    (mounted / "a").write_text("seen")
    (tmp_path / "private").write_text("unseen")
    machine = start_sandbox(mounts=[mounted], variables={"GIVEN": "2"})
    assert machine.run(f"cat {mounted}/a; echo $TRAINER_ONLY$GIVEN").stdout == "seen2\n"
    assert machine.run(f"touch {mounted}/b").status != 0
    assert "lo:" in (devices := machine.run("cat /proc/net/dev").stdout) and "eth" not in devices
    machine.run(f"ln -s {tmp_path}/private link; mkfifo pipe")
    for path in ("link", f"../..{tmp_path}/private", "pipe", "/proc/self/mem", "/", "a\0"):
        with pytest.raises(OSError):
            machine.read(path)
    machine.write(f"../../tmp/{os.getpid()}/deep/file", b"\xff")
    assert machine.read(f"/tmp/{os.getpid()}/deep/file") == b"\xff"
    assert not Path(f"/tmp/{os.getpid()}/deep").exists()


def test_background_processes_do_not_block_and_die_on_close(start_sandbox):
    marker, machine = f"600.{os.getpid()}1", start_sandbox()
    assert machine.run(f"setsid sleep {marker} & echo hi; exit 3").status == 3
    assert wait_until(lambda: is_alive(marker))
    machine.close()
    machine.close()
    assert not is_alive(marker)
    with pytest.raises(GraderFault, match="closed"):
        machine.run("true")


def test_exceeded_limit_kills_command_but_not_sandbox(start_sandbox):
    machine = start_sandbox()
    assert machine.run("sleep 30", seconds=0.1).exceeded == "time"
    assert machine.run("while :; do :; done", seconds=0.1).exceeded == "time"
    flood = machine.run("yes")
    assert (flood.exceeded, len(flood.stdout)) == ("output", LIMITS.output)
    assert machine.run("head -c 8000000 /dev/zero > big").status != 0
    assert machine.run(r"printf '\377'; kill -9 -1; kill -9 1; kill -INT 1").stdout == "\ufffd"
    assert machine.run("\0").status == machine.run("#" * 200_000).status == 126
    machine.run("for n in $(seq 40); do sleep 30 & done", seconds=0.3)
    assert machine.count_processes() <= LIMITS.processes
    machine.kill_processes()
    assert machine.count_processes() == 0 and machine.run("echo on").stdout == "on\n"


@pytest.mark.parametrize("start_sandbox", [None], indirect=True)
def test_memory_limit_sums_over_all_processes(start_sandbox):
    allocate_command = "python -c 'import time; x = b\"x\" * 80 * 2**20; time.sleep(5)'"
    command = f"{allocate_command} & {allocate_command} & {allocate_command} & wait -n"
    assert start_sandbox().run(command).exceeded == "memory"


@pytest.mark.parametrize("start_sandbox", [None], indirect=True)
def test_destruction_from_inside_differs_from_host_failure(start_sandbox, tmp_path):
    destroyed, killed = start_sandbox(), start_sandbox()
    with pytest.raises(Wrecked):
        destroyed.run("prlimit --pid 1 --nofile=0:0; sleep 5")
    os.kill(killed.machine._backend.process.pid, signal.SIGKILL)
    with pytest.raises(GraderFault, match="sandbox failed"):
        killed.run("sleep 5")
    for broken in ({"mounts": [tmp_path / "gone"]}, {"workspace": tmp_path / "gone"}):
        with pytest.raises(GraderFault, match="gone"):
            start_sandbox(**broken)


def test_only_busy_background_processes_are_killed_between_turns(start_sandbox):
    machine = start_sandbox(limits=replace(LIMITS, seconds=0.1))
    busy, idle = f"600.{os.getpid()}4", f"600.{os.getpid()}5"
    machine.run(f"sleep {idle} & ( (while :; do :; done); sleep {busy}) &", seconds=9)
    assert wait_until(lambda: is_alive(busy)) and is_alive(idle)


def test_shell_keeps_state_and_returns_when_idle(start_sandbox):
    machine = start_sandbox()
    machine.send_keys(b"cd /tmp; export A=4\n", 600)
    assert b"/tmp 42\r" in machine.send_keys(b"echo $PWD ${A}2\n", 600).output
    assert machine.send_keys(b"cat\n", 0.1).is_busy
    assert not machine.send_keys(b"\3", 600).is_busy
    assert machine.send_keys(b"kill -9 $$\n", 600).has_ended
    assert b"[]\r" in machine.send_keys(b'echo "[$A]"\n', 600).output


def test_cancellation_at_any_time_leaks_no_resources():
    marker = f"600.{os.getpid()}2"

    async def run_sandbox():
        machine = await Machine.start(Description())
        try:
            await machine.run(f"sleep {marker}")
        finally:
            await machine.close()

    async def cancel_after(delay):
        task = asyncio.create_task(run_sandbox())
        await asyncio.sleep(delay)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def main():
        await asyncio.gather(*map(cancel_after, (0, 0.001, 0.01, 0.03, 0.1, 0.3)))

    before = len(os.listdir("/proc/self/fd")), threading.active_count()  # noqa: PTH208
    asyncio.run(main())
    assert len(os.listdir("/proc/self/fd")) <= before[0] and not is_alive(marker)  # noqa: PTH208
    assert wait_until(lambda: threading.active_count() <= before[1])


@pytest.mark.parametrize("image", [None, *filter(None, [IMAGE])])
def test_sandbox_exits_when_pluton_is_killed(image):
    marker = f"600.{os.getpid()}3"
    script = f"""
import asyncio
from pluton.envs.sandbox import Description, Machine
async def main():
    await (await Machine.start(Description(image={image!r}))).run("sleep {marker}")
asyncio.run(main())"""
    with subprocess.Popen([sys.executable, "-c", script]) as pluton:
        was_alive = wait_until(lambda: is_alive(marker))
        pluton.kill()
    assert was_alive and wait_until(lambda: not is_alive(marker))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([], "called no tool"),
        ([ToolCall("ad", {})], "Did you mean `add`?"),
        ([ToolCall("add", {})], "needs the argument `n`"),
        ([ToolCall("add", {"n": True})], "of type integer"),
        ([ToolCall("add", {"n": 1, "m": 1})], "no argument `m`"),
        ([ToolCall("add", {"n": 1, "m": None})], "{'n': 1}"),
    ],
)
def test_invalid_tool_call_returns_error_message(calls, expected):
    async def execute_tool(call):
        return str(call.arguments)

    tools = [Tool("add", "", {"n": ("integer", "")})]
    [message] = asyncio.run(
        dispatch_tool_calls(Message("assistant", tool_calls=tuple(calls)), tools, execute_tool)
    )
    assert expected in message.content


def test_truncation_keeps_both_ends_and_complete_characters():
    assert truncate_middle("é" * 5, 10) == "é" * 5
    assert truncate_middle("aaé" + "x" * 90 + "ézz", 6) == "aa\n[... 92 bytes left out ...]\nzz"
