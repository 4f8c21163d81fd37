"""Runs an ASGI app with uvicorn on a background thread."""

import socket
import threading
import time
from functools import partial

import uvicorn
from starlette.applications import Starlette

from pluton.core.errors import RunError, UserError
from pluton.serve.protocol import BoundedProtocol

_BACKLOG = 2048
_SHUTDOWN_TIMEOUT_SECONDS = 5
# Exceeds clients' keep-alive timeouts, so the server never closes a connection being reused.
_KEEP_ALIVE_SECONDS = 120


def bind_socket(host: str, port: int) -> socket.socket:
    """Binds and listens. It is called before the model loads, so a port in use fails fast."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY on connections only if the protocol is IPPROTO_TCP.
    server_socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind((host, port))
        server_socket.listen(_BACKLOG)
    except OSError as error:
        server_socket.close()
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from None
    return server_socket


# Disables logging, WebSockets and proxy headers.
build_uvicorn_config = partial(
    uvicorn.Config,
    log_config=None,
    access_log=False,
    lifespan="off",
    ws="none",
    proxy_headers=False,
)


class ServerThread:
    def __init__(self, app: Starlette, server_socket: socket.socket) -> None:
        host, port = server_socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        config = build_uvicorn_config(
            app,
            http=BoundedProtocol,
            lifespan="on",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=[[server_socket]], daemon=True
        )
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise RunError("The server did not start.")
            time.sleep(0.005)

    def wait(self) -> None:
        while self._thread.is_alive():  # an interrupted join() would mark the thread as ended
            time.sleep(0.2)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
