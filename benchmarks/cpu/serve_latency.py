"""Measures the server's latency while other clients send slow or very large requests.

python -m benchmarks.cpu.serve_latency [--model M] [--chat-template granite] [--tokens 64]
"""

import argparse
import json
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.common.processes import PLUTON, start_server
from benchmarks.cpu.runner import SMOL
from pluton.core.hub import find_model

CHAT_PATH = "/v1/chat/completions"
SHORT_REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def build_object_schema(property_count: int, kind: str = "string") -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {f"p{i}": {"type": kind} for i in range(property_count)},
    }


def build_schema_request(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def build_scenarios(token_count: int) -> dict[str, tuple[str, int, dict[str, Any]]]:
    """Maps a name to the clients' behavior, their number, and changes to `SHORT_REQUEST`."""
    endless = {"n": 128, "max_tokens": 4000, "ignore_eos": True}
    logprobs = {"logprobs": True, "top_logprobs": 20}
    tools = [{"name": f"f{i}", "parameters": build_object_schema(30)} for i in range(1000)]
    parameters = build_object_schema(1000, "integer") | {"$defs": {"a": build_object_schema(1000)}}
    repeated_defs = {"tools": [{"name": "f", "parameters": parameters}], "tool_choice": "required"}
    pattern = build_schema_request({"type": "string", "pattern": "^(.*a.{30}){5}$"})
    return {
        "idle": ("read", 0, {}),
        "n 128, top_logprobs 20": ("read", 1, endless | logprobs | {"max_tokens": token_count}),
        "unread streams, n 128": ("unread", 2, endless | logprobs | {"stream": True}),
        "incomplete bodies": ("incomplete", 300, {}),
        "1 MB prompts": ("read", 8, {"messages": [{"role": "user", "content": "a b " * 250_000}]}),
        "16,000 messages": ("read", 8, {"messages": SHORT_REQUEST["messages"] * 16_000}),
        "1,000 tools": ("read", 8, {"tools": tools}),
        "250,000 arrays": ("read", 8, {"metadata": [[]] * 250_000}),
        "nesting 500 deep": ("read", 8, {"metadata": [json.loads("[" * 500 + "]" * 500)] * 500}),
        "3,000 properties": ("read", 8, build_schema_request(build_object_schema(3000))),
        "repeated $defs": ("read", 8, repeated_defs),
        "slow pattern, n 128": ("read", 1, endless | pattern | {"max_tokens": token_count}),
    }


def time_request(port: int, path: str, body: bytes | None = None) -> tuple[int, float]:
    """Returns the status, and the seconds until the end of the response."""
    start_time, connection = time.perf_counter(), HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        response.read()
        return response.status, time.perf_counter() - start_time
    finally:
        connection.close()


def measure_scenario(port: int, behavior: str, client_count: int, body: bytes) -> str:
    """Polls /health and a one-token chat until the clients finish, or for 10 s if they never do."""
    with ThreadPoolExecutor(client_count + 2) as pool, ExitStack() as stack:
        if behavior == "read":
            clients = [
                pool.submit(time_request, port, CHAT_PATH, body) for _ in range(client_count)
            ]
        else:
            clients = []
            head = f"POST {CHAT_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            data = f"{head}\r\n\r\n".encode() + (body if behavior == "unread" else body[:9])
            for _ in range(client_count):
                with suppress(ConnectionError):  # rejected with 429
                    stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        end_time = time.monotonic() + (1 if clients else 10)

        def poll_route(path: str, body: bytes | None) -> list[tuple[int, float]]:
            results = []
            while time.monotonic() < end_time or not all(client.done() for client in clients):
                results.append(time_request(port, path, body))
                time.sleep(0.05)
            return results

        health = pool.submit(poll_route, "/health", None)
        chats = poll_route(CHAT_PATH, json.dumps(SHORT_REQUEST).encode())
    chat_seconds = [seconds for _, seconds in chats]
    statuses = sorted({client.result()[0] for client in clients})
    duration = max((client.result()[1] for client in clients), default=0)
    return (
        f"/health max {max(seconds for _, seconds in health.result()):.3f} s | "
        f"chat median {statistics.median(chat_seconds):.3f} s, max {max(chat_seconds):.3f} s, "
        f"{sum(status != 200 for status, _ in chats)}/{len(chats)} failed | "
        f"load {statuses} in {duration:.1f} s"
    )


def measure_latency(options: argparse.Namespace, output_directory: Path) -> None:
    command = [PLUTON, "serve", find_model(options.model).fetch_weights()]
    command += ["--chat-template", options.chat_template] if options.chat_template else []
    with start_server(command, output_directory / "server.log") as (port, _):
        time_request(port, CHAT_PATH, json.dumps(SHORT_REQUEST).encode())  # warm-up
        for name, (behavior, client_count, changes) in build_scenarios(options.tokens).items():
            body = json.dumps(SHORT_REQUEST | changes, separators=(",", ":")).encode()
            print(f"{name:24}", measure_scenario(port, behavior, client_count, body), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--chat-template", help="`granite` supports tools.")
    parser.add_argument("--tokens", type=int, default=64, help="Tokens per choice.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure_latency(arguments, Path(scratch))
