"""Schedules the CPU-bound Python work of requests.

Such work blocks the event loop, and on any thread it starves the engine, which must reacquire the
GIL after each tensor operation. Long work is therefore followed by an equally long pause.
"""

import asyncio
import threading
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

_SIZE_CLASS_BYTES = (2**15, 2**19)  # upper bounds; the last class has none
_THREADS_BY_SIZE_CLASS = (4, 1, 1)
_MAX_UNTHROTTLED_SECONDS = 0.02
_TIME_SLICE_SECONDS = 0.002
BLOCK_BYTES = 2**16


class WorkerQueues:
    """Runs jobs on threads, with a queue per size class, so small jobs never wait for large."""

    def __init__(self) -> None:
        self._executors = [ThreadPoolExecutor(count) for count in _THREADS_BY_SIZE_CLASS]
        self._thread_state = threading.local()

    async def run_job[T](self, job: Callable[[], T], input_bytes: int) -> T:
        executor = self._executors[bisect_left(_SIZE_CLASS_BYTES, input_bytes)]
        return await asyncio.wrap_future(executor.submit(self._run_throttled, job))

    def _run_throttled[T](self, job: Callable[[], T]) -> T:
        if (pause := getattr(self._thread_state, "resume_time", 0) - time.monotonic()) > 0:
            time.sleep(pause)
        start_time = time.thread_time()
        try:
            return job()
        finally:
            if (cpu_seconds := time.thread_time() - start_time) > _MAX_UNTHROTTLED_SECONDS:
                self._thread_state.resume_time = time.monotonic() + cpu_seconds


class TimeSlicer:
    """Runs lazy serialization on the event loop in short time slices, round-robin."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def join_fragments(self, fragments: Iterable[str]) -> AsyncIterator[bytes]:
        """Yields blocks of at least `BLOCK_BYTES`, and then the shorter, possibly empty, rest."""
        block, deadline = bytearray(), time.thread_time() + _TIME_SLICE_SECONDS
        for fragment in fragments:
            block += fragment.encode()
            if len(block) >= BLOCK_BYTES:
                yield bytes(block)
                block.clear()
            if time.thread_time() > deadline:
                async with self._lock:
                    await asyncio.sleep(_TIME_SLICE_SECONDS)
                deadline = time.thread_time() + _TIME_SLICE_SECONDS
        yield bytes(block)
