"""Every program here is bounded, so that a failing guard cannot harm the host."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from pluton.core.errors import GraderFault, UserError
from pluton.envs.sandbox import Command, CommandRunner, Limits, Sandbox, python
from pluton.envs.sandbox.commands import MB
from tests.helpers.sandbox import sandbox  # noqa: F401


def run_python(code, *arguments, **options):
    return CommandRunner()(Command(python("-c", code, *map(str, arguments)), **options))


def find_processes(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or [])]


def is_sleeping(marker):
    return any(process.info["cmdline"][0] == "sh" for process in find_processes(marker))


def wait_until(condition):
    for _ in range(1000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("timed out waiting for the condition")


def test_command_receives_files_and_stdin_and_returns_output_and_status(tmp_path):
    (host_file := tmp_path / "private").write_text("shown ")
    host_file.chmod(0o600)
    script = "cat a b /dev/stdin >/dev/stdout; echo x >>b; printf '\\377'; echo why >&2; exit 3"
    outcome = CommandRunner()(
        Command(["sh", "-c", script], {"a": b"file "}, {"b": host_file}, b"input")
    )
    assert (outcome.status, outcome.stdout, outcome.cause) == (3, "file shown input\ufffd", "why")
    assert host_file.read_text() == "shown "
    with pytest.raises(ValueError, match="working directory"):
        CommandRunner()(Command(["true"], {"../a": b""}))


def test_file_is_mounted_from_private_directory_of_any_owner(tmp_path):
    (directory := tmp_path / "home").mkdir(0o700)
    (directory / "file").write_text("shown")
    os.chown(directory, os.getuid() or 1234, -1)
    assert (
        CommandRunner()(Command(["cat", "a"], read_only_files={"a": directory / "file"})).stdout
        == "shown"
    )


def test_sandbox_cannot_connect_to_host_server():
    code = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1])), 5)"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        subprocess.run(python("-c", code, port), check=True)
        assert "ConnectionRefusedError" in run_python(code, port).cause


def test_host_files_variables_and_packages_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("PLUTON_TEST_SECRET", "hush")
    (host_file := tmp_path / "own.txt").write_text("hush")
    code = (
        "import glob, importlib.util, os, sys; os.symlink(sys.argv[1], 'link')\n"
        "print([path for path in [*sys.argv[1:], 'link'] if os.path.exists(path)])\n"
        "print([name for name in ('pip', 'pytest', 'pluton') if importlib.util.find_spec(name)])\n"
        "print(os.environ, [open(path).read() for path in glob.glob('/proc/*/environ')])"
    )
    outcome = run_python(code, host_file, __file__, Path(sys.base_prefix, "include"))
    assert outcome.succeeded
    assert outcome.stdout.startswith("[]\n[]\n")
    assert "hush" not in outcome.stdout


def test_only_scratch_directories_are_writable_and_start_empty():
    code = (
        "import os, sys\n"
        "directories = ['.', '/tmp', '/dev/shm', '/', '/dev', '/usr/lib', sys.path[-1]]\n"
        "print([f for f in directories if os.access(f, os.W_OK)], os.path.exists('/tmp/mark'), "
        "os.listdir()); open('/tmp/mark', 'w'); open('mark', 'w')"
    )
    assert [run_python(code).stdout for _ in range(2)] == [
        "['.', '/tmp', '/dev/shm'] False []\n"
    ] * 2


def test_processes_are_limited_even_for_root():
    code = (
        "import os, time\nfor count in range(1, 20):\n"
        "    try: os.fork() or (time.sleep(5), os._exit(0))\n    except OSError: break\n"
        "print(count)"
    )
    assert run_python(code, limits=Limits(processes=5)).stdout == "5\n"


def test_memory_is_limited_for_one_process_and_over_all():
    limits = Limits(memory=128 * MB)
    assert run_python("b'x' * 200 * 2**20", limits=limits).cause == "MemoryError"
    code = "import os, time; os.fork(); os.fork(); held = b'x' * 60 * 2**20; time.sleep(8)"
    assert run_python(code, limits=limits).exceeded == "memory"


def test_namespaces_and_unaccounted_memory_are_blocked():
    assert (
        run_python("import ctypes; print(ctypes.CDLL(None).memfd_create(b'x', 0))").stdout == "-1\n"
    )
    assert "not implemented" in CommandRunner()(Command(["unshare", "--user", "true"])).cause


def test_threads_and_process_pools_work():
    code = (
        "import concurrent.futures as f\nfor pool in f.ProcessPoolExecutor, f.ThreadPoolExecutor:\n"
        "    with pool(2) as p: print(sum(p.map(abs, [-1, -2])))"
    )
    assert run_python(code).stdout == "3\n3\n"


def test_disk_and_output_are_limited():
    code = "for name in range(8): open(str(name), 'wb').write(bytes(2**20))"
    assert "No space left" in run_python(code, limits=Limits(disk=4 * MB)).cause
    outcome = run_python("for _ in range(10**7): print('x')", limits=Limits(output=1000))
    assert (outcome.exceeded, outcome.stdout) == ("output", "x\n" * 500)
    outcome = run_python("import sys; sys.stderr.write('x' * 10**6)")
    assert outcome.succeeded and len(outcome.stderr) < 10**5


def test_time_limit_sums_processes_and_counts_sleep():
    code = (
        "import os, time; os.fork(); os.fork()\nwhile time.process_time() < 0.25: pass\nos.wait()"
    )
    assert run_python(f"{code}; time.sleep(0.5)", limits=Limits(seconds=0.3)).exceeded == "time"
    assert run_python("import time; time.sleep(20)", limits=Limits(seconds=0.1)).exceeded == "time"


def test_time_limit_excludes_cpu_contention():
    core = str(min(os.sched_getaffinity(0)))
    spin = python("-c", "import time\nwhile time.process_time() < 0.25: pass")
    command = Command(["taskset", "-c", core, *spin], limits=Limits(seconds=0.45))
    with ThreadPoolExecutor(7) as threads:
        assert all(outcome.succeeded for outcome in threads.map(CommandRunner(), [command] * 7))


def test_children_do_not_outlive_the_command():
    marker = uuid.uuid4().hex
    script = f"setsid sh -c 'sleep 20; :' {marker} & echo hi"
    outcome = CommandRunner()(Command(["sh", "-c", script]))
    assert (outcome.stdout, outcome.succeeded, find_processes(marker)) == ("hi\n", True, [])


@pytest.mark.parametrize("stop_method", ["cancel", "close"])
def test_canceled_call_leaves_no_process(stop_method):
    pool, marker = Sandbox(), uuid.uuid4().hex
    command = Command(["sh", "-c", "sleep 40; :", marker], limits=Limits(seconds=60))

    async def main():
        task = asyncio.create_task(pool.call(lambda run: run(command)))
        await asyncio.to_thread(wait_until, lambda: is_sleeping(marker))
        task.cancel() if stop_method == "cancel" else pool.close()
        with pytest.raises((asyncio.CancelledError, GraderFault)):
            await task
        return await pool.call(lambda run: run(Command(["true"])))

    assert asyncio.run(main()).succeeded
    wait_until(lambda: not find_processes(marker))


def test_killing_pluton_leaves_no_process():
    marker = uuid.uuid4().hex
    code = (
        "from pluton.envs.sandbox import *\n"
        f"CommandRunner()(Command(['sh', '-c', 'sleep 40; :', '{marker}']))"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as pluton:
        wait_until(lambda: is_sleeping(marker))
        pluton.kill()
    wait_until(lambda: not find_processes(marker))


def test_sandbox_failure_raises_instead_of_failing_command(tmp_path):
    with pytest.raises(GraderFault, match="sandbox failed"):
        CommandRunner()(Command(["true"], read_only_files={"gone": tmp_path / "gone"}))
    with pytest.raises(GraderFault, match="`timeout`"):
        CommandRunner(timeout=0.1)(Command(["sleep", "5"]))


@pytest.mark.parametrize(
    ("stderr", "fix"),
    [
        (None, "apt install bubblewrap"),
        ("bwrap: setting up uid map: Permission denied", "AppArmor"),
        ("bwrap: Unknown option --size", "0.7 or later"),
    ],
)
def test_missing_or_broken_bwrap_is_reported_with_fix(tmp_path, monkeypatch, stderr, fix):
    if stderr:
        (tmp_path / "bwrap").write_text(f"#!{shutil.which('sh')}\necho '{stderr}' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=fix):
        Sandbox()
