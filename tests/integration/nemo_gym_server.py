"""One of NeMo-Gym's own resource servers, on loopback, without Ray or a head server.

Run it with a Python that has nemo-gym: python nemo_gym_server.py NAME SOCKET_DESCRIPTOR
"""

import importlib
import socket
import sys
from unittest.mock import MagicMock

import uvicorn
from nemo_gym.base_resources_server import SimpleResourcesServer
from nemo_gym.server_utils import ServerClient


def main(name: str, descriptor: str) -> None:
    module = importlib.import_module(f"resources_servers.{name}.app")
    [kind] = (
        value
        for value in vars(module).values()
        if isinstance(value, type) and SimpleResourcesServer in value.__bases__
    )
    bound = socket.socket(fileno=int(descriptor))
    host, port = bound.getsockname()
    config = kind.model_fields["config"].annotation(host=host, port=port, entrypoint="", name=name)
    # The client is for calls to other servers, which these do not make.
    server = kind(config=config, server_client=MagicMock(spec=ServerClient))
    app = server.setup_webserver()
    server.setup_exception_middleware(app)
    print("ready", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([bound])


if __name__ == "__main__":
    main(*sys.argv[1:])
