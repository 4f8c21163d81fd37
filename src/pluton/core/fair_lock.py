"""An async FIFO lock that tasks on different threads and event loops can share."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class FairLock:
    """An uncontended acquisition does not yield to the event loop. The lock is not reentrant."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._is_locked = False
        self._waiters: deque[tuple[asyncio.AbstractEventLoop, Future[None]]] = deque()

    async def __aenter__(self) -> None:
        with self._mutex:
            if not self._is_locked:
                self._is_locked = True
                return
            waiter: Future[None] = Future()
            self._waiters.append((asyncio.get_running_loop(), waiter))
        try:
            await asyncio.wrap_future(waiter)
        except BaseException:
            if not waiter.cancel():  # ownership was transferred before the cancellation
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        """Transfers ownership directly to the first waiter, so a new caller cannot overtake it."""
        with self._mutex:
            while self._waiters:
                loop, waiter = self._waiters.popleft()
                if not loop.is_closed() and waiter.set_running_or_notify_cancel():
                    waiter.set_result(None)
                    return
            self._is_locked = False
