"""Runs coroutines from synchronous code."""

import asyncio
import atexit
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pluton.core import interrupt

_POLL_INTERVAL_SECONDS = 0.1

_loop_owners: dict[asyncio.AbstractEventLoop, threading.Thread] = {}
_loop_owners_lock = threading.Lock()


def _get_thread_loop() -> asyncio.AbstractEventLoop:
    """Returns the calling thread's idle event loop.

    A reward function's clients and locks are bound to their first loop, so a thread keeps its
    loop between calls, and a new thread inherits the loop of one that has exited.
    """
    thread = threading.current_thread()
    with _loop_owners_lock:
        idle = {loop: owner for loop, owner in _loop_owners.items() if not loop.is_running()}
        candidates = [loop for loop, owner in idle.items() if owner is thread]
        candidates += [loop for loop, owner in idle.items() if not owner.is_alive()]
        if not candidates:
            candidates.append(asyncio.new_event_loop())
            atexit.register(candidates[0].close)
        loop = candidates[0]
        if _loop_owners.get(loop) is not thread:
            _loop_owners.pop(loop, None)  # insertion order keeps a thread's first loop first
            _loop_owners[loop] = thread
        return loop


async def _run_interruptibly[T](coroutine: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(coroutine)
    while not (await asyncio.wait([task], timeout=_POLL_INTERVAL_SECONDS))[0]:
        interrupt.check_interrupt()
    return task.result()


async def run_while_pending(
    coroutine: Coroutine[Any, Any, Any], other: "asyncio.Future[Any]"
) -> bool:
    """Runs `coroutine` until it or `other` ends, and returns whether `other` is still running."""
    task = asyncio.create_task(coroutine)
    try:
        await asyncio.wait([task, other], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
    finally:
        task.cancel()
    return not other.done()


def run_in_new_thread[T](function: Callable[[], T]) -> Future[T]:
    """Runs torch code off the event loop, on a thread that then exits with its OpenMP thread pool.

    While a second OpenMP pool exists, even if idle, both sleep between calls and run 25% slower.
    """
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(function)
    finally:
        thread.shutdown(wait=False)


def run_async[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` on the calling thread's loop. An error cancels all tasks of that loop."""
    loop = _get_thread_loop()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # another loop, such as a notebook's, is running on this thread
        with ThreadPoolExecutor(1) as executor:
            context = contextvars.copy_context()
            return executor.submit(lambda: context.run(_run_on_loop, loop, coroutine)).result()
    return _run_on_loop(loop, coroutine)


def _run_on_loop[T](loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return loop.run_until_complete(_run_interruptibly(coroutine))
    except BaseException:
        if pending_tasks := asyncio.all_tasks(loop):
            for task in pending_tasks:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*pending_tasks, return_exceptions=True))
        raise
