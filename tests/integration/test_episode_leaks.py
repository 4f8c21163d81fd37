"""Terminal episodes leak no resource when they finish, are cancelled or are killed."""

import asyncio
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from pluton.core.errors import GraderFault
from pluton.envs.terminal.env import TerminalSettings
from tests.helpers.external_programs import build_tool_call
from tests.helpers.sandbox import sandbox  # noqa: F401
from tests.helpers.serving import wait_until

pytestmark = pytest.mark.manual

EPISODE_COUNT, MAX_CONCURRENCY = 500, 8
SLEEP_COMMAND = "sleep 86400.5"  # the unusual duration identifies this test's processes
COMMANDS = [
    f"setsid {SLEEP_COMMAND} & {SLEEP_COMMAND} &",
    "seq 9999 > /tmp/numbers",
    "sleep 0.05; ls",
]


def open_environment():
    return TerminalSettings(check_solutions=False).open()


async def run_episode(environment, index, kill_sandbox):
    rows = environment.list_all_rows()
    episode = environment.episode(rows[index % len(rows)].values)
    try:
        await episode.start()
        for command in COMMANDS:
            await episode.step(build_tool_call("bash", command=command))
            if kill_sandbox and episode.machine._backend:
                episode.machine._backend.process.kill()
        await episode.grade_final_state()
        return "scored"
    except GraderFault:
        return "killed"
    finally:
        await episode.close()


async def run_episodes():
    """Every fourth episode has a short timeout, and every eighth has its sandbox killed."""
    environment, rng = open_environment(), random.Random(0)
    semaphore = asyncio.Semaphore(MAX_CONCURRENCY)

    async def run_with_timeout(index):
        timeout = rng.random() ** 2 if index % 4 == 0 else None
        async with semaphore:
            with suppress(TimeoutError):
                episode = run_episode(environment, index, kill_sandbox=index % 8 == 1)
                return await asyncio.wait_for(episode, timeout)
            return "cancelled"

    return Counter(await asyncio.gather(*map(run_with_timeout, range(EPISODE_COUNT))))


def count_processes():
    """Counts the processes that run `SLEEP_COMMAND` and this process's unreaped children."""
    listing = subprocess.check_output(["ps", "-eo", "ppid,args"], text=True)
    return sum(
        command == SLEEP_COMMAND or (parent == str(os.getpid()) and not command.startswith("ps"))
        for parent, command in (line.split(None, 1) for line in listing.splitlines())
    )


def count_resources(temporary_directory):
    return Counter(
        processes=count_processes(),
        threads=threading.active_count(),
        descriptors=len(list(Path("/proc/self/fd").iterdir())),
        files=len(list(temporary_directory.rglob("*"))),
        mounts=Path("/proc/self/mounts").read_text().count("/.pluton"),
    )


def test_episodes_and_a_killed_parent_process_leak_nothing(tmp_path, monkeypatch):
    open_environment().list_all_rows()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    initial_counts = count_resources(tmp_path)
    assert asyncio.run(run_episodes()).keys() == {"scored", "killed", "cancelled"}
    script = f"import asyncio, {__name__} as test; asyncio.run(test.run_episodes())"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            wait_until(lambda: count_processes() >= initial_counts["processes"] + 5)
        finally:
            process.kill()
    time.sleep(1)
    assert count_resources(tmp_path) - initial_counts == Counter()
