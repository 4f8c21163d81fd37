"""Admission control: the sequence slots and the buffer memory that all requests share."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pluton.serve.errors import ApiError

SequenceJob = Callable[[], Coroutine[Any, Any, None]]


@dataclass(eq=False)
class _SequenceGroup:
    """The sequences of one request."""

    pending: deque[SequenceJob]
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


class SequenceSlots:
    """A sequence holds a slot only while it runs or waits in the engine.

    A request's first sequence starts at once. A further one starts only while the batch has more
    free rows than the request already uses, and more than a quarter of its rows free. A large `n`
    therefore leaves rows for later requests, however large its `max_tokens` is.
    """

    def __init__(self, max_sequences: int, max_batch_size: int) -> None:
        self._max_sequences = max_sequences
        self._batch_size = min(max_sequences, max_batch_size)
        self._active_count = 0
        self._groups: list[_SequenceGroup] = []

    def check_capacity(self, sequence_count: int = 1) -> None:
        if sequence_count > self._max_sequences:
            message = f"This server runs up to {self._max_sequences} concurrent sequences."
            raise ApiError(400, message, "n")
        if self._active_count >= self._max_sequences:
            raise ApiError(429, "The server's queue is full. Try again soon.", code="queue_full")

    @contextmanager
    def run_jobs(self, jobs: Sequence[SequenceJob]) -> Iterator[None]:
        """Starts `jobs` in order as slots allow, and cancels the unfinished ones on exit."""
        self.check_capacity(len(jobs))
        self._groups.append(group := _SequenceGroup(deque(jobs)))
        try:
            self._start_pending_jobs()
            yield
        finally:
            self._groups.remove(group)
            for task in group.tasks:
                task.cancel()

    def _start_pending_jobs(self) -> None:
        while candidates := [group for group in self._groups if group.pending]:
            group = min(candidates, key=lambda group: len(group.tasks))
            free_rows = self._batch_size - self._active_count
            if group.tasks and free_rows <= max(len(group.tasks), self._batch_size // 4):
                return
            group.tasks.add(task := asyncio.create_task(group.pending.popleft()()))
            self._active_count += 1
            task.add_done_callback(partial(self._release_slot, group))

    def _release_slot(self, group: _SequenceGroup, task: asyncio.Task[None]) -> None:
        group.tasks.remove(task)
        self._active_count -= 1
        self._start_pending_jobs()


class BufferBudget:
    """Bounds the total size of request bodies and unsent output.

    Above `max_bytes`, it aborts the request that buffers the most. Rejecting the newest request
    instead would let slow clients lock out all others.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._total_bytes = max_bytes, 0
        self._bytes_by_request: dict[asyncio.Timeout, int] = {}

    @asynccontextmanager
    async def track_request(self) -> AsyncIterator[Callable[[int], None]]:
        """Yields a function that adds to the request's byte count, or subtracts if negative."""
        cancel_scope = asyncio.timeout(None)
        self._bytes_by_request[cancel_scope] = 0
        try:
            async with cancel_scope:
                yield partial(self._add_bytes, cancel_scope)
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            message = (
                f"Request bodies and unsent output exceed the server's limit of {self._max_bytes} "
                "bytes, and this request is the largest. Reduce `n`, `max_tokens` or "
                "`top_logprobs`, or set `stream` and read the response as it arrives."
            )
            raise ApiError(413, message, code="buffer_limit_exceeded") from None
        finally:
            self._total_bytes -= self._bytes_by_request.pop(cancel_scope, 0)

    def _add_bytes(self, cancel_scope: asyncio.Timeout, byte_count: int) -> None:
        if cancel_scope not in self._bytes_by_request:  # already aborted or finished
            return
        self._bytes_by_request[cancel_scope] += byte_count
        self._total_bytes += byte_count
        if self._total_bytes > self._max_bytes:
            largest = max(self._bytes_by_request, key=self._bytes_by_request.__getitem__)
            self._total_bytes -= self._bytes_by_request.pop(largest)
            largest.reschedule(0)
