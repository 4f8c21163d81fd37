import os
import signal
from functools import partial

import pytest

from pluton.core.errors import CallFailedError, GraderFault, UserError
from pluton.envs.hosting.workers import CpuTimeExceeded, WorkerPool


class Interpreter:
    def evaluate(self, source):
        return eval(source)

    def raise_error(self, error):
        raise error


@pytest.fixture(scope="module")
def workers():
    workers = WorkerPool(Interpreter, cpu_seconds=0.3)
    yield workers
    workers.close()


@pytest.mark.parametrize(
    ("method", "argument", "error_type", "message"),
    [
        ("evaluate", "1 / 0", CallFailedError, "ZeroDivisionError"),
        ("evaluate", "bytes(2**60)", CallFailedError, "MemoryError"),
        ("evaluate", "lambda: 0", CallFailedError, "cannot be pickled"),
        ("evaluate", lambda: 0, CallFailedError, "pickle"),
        ("evaluate", "sum(range(10**12))", CpuTimeExceeded, "CPU time"),
        ("raise_error", KeyboardInterrupt(), CallFailedError, "KeyboardInterrupt"),
        ("raise_error", GraderFault("server down"), GraderFault, "server down"),
        ("raise_error", UserError("bad row"), UserError, "bad row"),
    ],
)
def test_call_failures_are_distinct_from_outages(workers, method, argument, error_type, message):
    error = workers.submit(method, argument).exception()
    assert type(error) is error_type and message in str(error)
    assert workers.submit("evaluate", "1 + 1").result() == 2


def test_crashes_do_not_fail_queued_calls(workers):
    crashes = [workers.submit("evaluate", "os._exit(3)", subject="task") for _ in range(3)]
    assert workers.submit("evaluate", "7", subject="task").result() == 7
    assert {type(crash.exception()) for crash in crashes} == {CallFailedError}


def test_process_killed_while_idle_is_restarted(workers):
    process_id = workers.submit("evaluate", "os.getpid()").result()
    os.kill(process_id, signal.SIGKILL)
    os.waitid(os.P_PID, process_id, os.WEXITED | os.WNOWAIT)
    assert workers.submit("evaluate", "7").result() == 7


def test_timeouts_on_one_subject_are_call_failures():
    workers = WorkerPool(Interpreter, seconds=0.1)
    calls = [workers.submit("evaluate", "signal.pause()", subject="task") for _ in range(4)]
    assert {type(call.exception()) for call in calls} == {CallFailedError}
    workers.close()


@pytest.mark.parametrize("factory", [partial(os._exit, 3), range])
def test_failed_start_is_an_outage(factory):
    workers = WorkerPool(factory)
    assert type(workers.submit("evaluate", "7").exception()) is GraderFault
    workers.close()
