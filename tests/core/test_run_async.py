"""`run_async` from several threads, and inside a running event loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pluton.core.event_loop import run_async


async def get_loop():
    return asyncio.get_running_loop()


def test_error_does_not_cancel_tasks_of_other_threads():
    started, released = threading.Event(), threading.Event()

    async def wait_for_release():
        started.set()
        return await asyncio.to_thread(released.wait, 60)

    async def raise_error():
        raise ValueError("expected")

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_async, wait_for_release())
        started.wait(60)
        try:
            with pytest.raises(ValueError, match="expected"):
                run_async(raise_error())
        finally:
            released.set()
        assert future.result() is True


def test_thread_reuses_its_loop_inside_a_running_loop():
    async def run_nested():
        return run_async(get_loop())

    with ThreadPoolExecutor(1) as executor:  # leaves a loop that the nested call can inherit
        executor.submit(run_async, get_loop()).result()
        loop = run_async(get_loop())
    assert asyncio.run(run_nested()) is loop
    assert run_async(run_nested()) is not loop
    assert run_async(get_loop()) is loop


def test_new_thread_inherits_loop_of_exited_thread():
    loops = []
    for _ in range(2):
        with ThreadPoolExecutor(1) as executor:
            loops.append(executor.submit(run_async, get_loop()).result())
    assert loops[0] is loops[1]
