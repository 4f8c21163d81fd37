"""Runs llama-quantize, and llama-server on a private Unix socket."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import torch

from pluton.core.errors import RunError
from pluton.export.formats import QUANTIZER

SERVER, CONTEXT_LENGTH = "llama-server", 2048
_TIMEOUT_SECONDS = 1800
# Use the CPU, as the GPU may be full, and an fp32 KV cache, so that only the file adds error.
_SERVER_OPTIONS = (
    f"--offline --no-warmup -fit off -ngl 0 -c {CONTEXT_LENGTH} -np 1 -fa off -ctk f32 -ctv f32"
)


def _get_subprocess_environment() -> dict[str, str]:
    """Omits the `LLAMA_*` variables, which set options such as API keys and model downloads."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _make_process_error(program: str, log: bytes) -> RunError:
    log_tail = "\n".join(log.decode(errors="replace").strip().split("\n")[-8:])
    return RunError(f"`{program}` failed:\n{log_tail}")


def quantize_gguf(unquantized_path: Path, gguf_type: str, path: Path) -> None:
    arguments = (unquantized_path.resolve(), path.resolve(), gguf_type, torch.get_num_threads())
    result = subprocess.run(
        [QUANTIZER, *map(str, arguments)], capture_output=True, env=_get_subprocess_environment()
    )
    if result.returncode:
        raise _make_process_error(QUANTIZER, result.stderr)


class LlamaServerClient:
    def __init__(self, address: Path) -> None:
        self._address = address

    def post_json(self, path: str, **body: Any) -> dict[str, Any]:
        """Returns the JSON response to a POST. A rejected request has an `error` key."""
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_TIMEOUT_SECONDS)
            connection.sock.connect(str(self._address))
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            return json.loads(connection.getresponse().read().decode(errors="replace"))

    def is_ready(self) -> bool:
        try:
            return "tokens" in self.post_json("/tokenize", content="a")
        except OSError, HTTPException:
            return False

    def tokenize_text(self, text: str) -> list[int]:
        """Tokenizes `text`, parsing control tokens and adding the BOS if the file requires one."""
        return self.post_json("/tokenize", content=text, add_special=True)["tokens"]

    def get_top_logprobs(
        self, tokens: list[int], count: int, forced_token: int
    ) -> dict[int, float]:
        """Returns the top `count` log-probs of the next token.

        It forces `forced_token`, because a partial UTF-8 character would return no log-probs.
        """
        options = {"n_predict": 1, "temperature": 0, "logit_bias": [[forced_token, 1e6]]}
        reply = self.post_json("/completion", prompt=tokens, n_probs=count, **options)
        if not reply.get("completion_probabilities"):
            raise RunError(f"`{SERVER}` gave no prediction: {reply.get('error')}")
        top_logprobs = reply["completion_probabilities"][0]["top_logprobs"]
        return {
            e["id"]: float("nan") if e["logprob"] is None else e["logprob"] for e in top_logprobs
        }


@contextmanager
def run_llama_server(file: Path) -> Iterator[LlamaServerClient]:
    with tempfile.TemporaryDirectory() as scratch:
        address, log = Path(scratch, "llama.sock"), Path(scratch, "log")
        arguments = ("-m", file.resolve(), "--host", address, "-t", torch.get_num_threads())
        command = [SERVER, *map(str, arguments), *_SERVER_OPTIONS.split()]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=_get_subprocess_environment()
            )
        try:
            server, deadline = LlamaServerClient(address), time.monotonic() + _TIMEOUT_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise _make_process_error(SERVER, log.read_bytes())
                time.sleep(0.02)
            yield server
        except ConnectionError, TimeoutError, HTTPException:
            raise _make_process_error(SERVER, log.read_bytes()) from None
        finally:
            process.kill()
            process.wait()
