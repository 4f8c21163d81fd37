"""Adds a write timeout and a connection limit to uvicorn's HTTP protocol."""

import asyncio
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

_WRITE_TIMEOUT_SECONDS = 60
_MAX_CONNECTIONS = 4096


def get_max_connections() -> int:
    """Leaves a quarter of the file descriptors for other uses."""
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    return min(_MAX_CONNECTIONS, descriptor_limit * 3 // 4)


class BoundedProtocol(H11Protocol):
    """It aborts connections, because `close` would wait for the client to read the buffer."""

    _write_timer: asyncio.TimerHandle | None = None
    _last_read_time = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """At the limit, it evicts the least recently active connection that awaits input."""
        super().connection_made(transport)
        self._last_read_time = time.monotonic()
        if len(self.connections) > get_max_connections():
            candidates = (
                connection
                for connection in self.connections
                if isinstance(connection, BoundedProtocol) and connection._is_awaiting_input()
            )
            evicted = min(candidates, key=lambda connection: connection._last_read_time)
            self.connections.discard(evicted)
            evicted.transport.abort()

    def _is_awaiting_input(self) -> bool:
        return self.cycle is None or self.cycle.more_body or self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self._last_read_time = time.monotonic()
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(_WRITE_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_write_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_write_timer()

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
