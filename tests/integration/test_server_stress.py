"""The server stays healthy under waves of clients that disconnect or send malformed requests."""

import asyncio
import json
import random
import urllib.request
from collections import Counter

import pytest

from benchmarks.common.processes import PLUTON, start_server
from tests.helpers.serving import wait_until
from tests.helpers.support import write_tiny_model

pytestmark = pytest.mark.manual

WAVE_COUNT, CLIENTS_PER_WAVE = 12, 200
# Besides these, any request can be rejected with 429.
EXPECTED_OUTCOMES = {
    "valid": "200",
    "json_object": "200",
    "disconnect": "disconnected",
    "partial_request": "disconnected",
    "truncated_json": "400",
    "random_bytes": "400",
    "oversized": "413",
}


def build_body(behavior, rng):
    text = "".join(rng.choices("abc ", k=rng.randint(1, 200)))
    request = {"messages": [{"role": "user", "content": text}], "stream": rng.random() < 0.5}
    request["max_tokens"] = 4000 if behavior == "disconnect" else rng.randint(1, 12)
    request["n"] = rng.choice([1, 1, 1, 3])
    if behavior == "json_object":
        request["response_format"] = {"type": "json_object"}
    body = json.dumps(request).encode()
    invalid_bodies = {
        "truncated_json": body[:-9],
        "random_bytes": rng.randbytes(99),
        "oversized": body + b" " * 2**21,
    }
    return invalid_bodies.get(behavior, body)


async def send_request(port, behavior, rng):
    """Returns the HTTP status, or `disconnected` if the client did not wait for one."""
    body = build_body(behavior, rng)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    data = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data[: rng.randrange(len(data))] if behavior == "partial_request" else data)
        if EXPECTED_OUTCOMES[behavior] == "disconnected":
            await asyncio.sleep(rng.random() * 3)
            return "disconnected"
        async with asyncio.timeout(300):
            status = (await reader.readline()).split()[1].decode()
            return "500" if status == "200" and b'"error"' in await reader.read() else status
    except ConnectionError:  # the server closes the connection without reading an oversized body
        return "413" if behavior == "oversized" else "reset"
    finally:
        writer.transport.abort()


async def run_wave(port, rng):
    behaviors = rng.choices(["valid", "valid", *EXPECTED_OUTCOMES], k=CLIENTS_PER_WAVE)
    outcomes = await asyncio.gather(*(send_request(port, behavior, rng) for behavior in behaviors))
    return Counter(zip(behaviors, outcomes, strict=True))


def is_idle(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        samples = [line.split() for line in response.read().decode().splitlines()]
    return {float(sample[1]) for sample in samples if sample[0].endswith("_sequences")} == {0}


def test_waves_of_faulty_clients_leak_no_sequences_or_descriptors(tmp_path):
    model_directory = write_tiny_model(tmp_path / "model", max_position_embeddings=8192)
    command = [PLUTON, "serve", model_directory, "--cache-tokens", 2048]
    with start_server(command, tmp_path / "server.log") as (port, server):
        descriptor_counts = []
        for seed in range(WAVE_COUNT):
            outcome_counts = asyncio.run(run_wave(port, random.Random(seed)))
            assert outcome_counts["valid", "200"] > 0
            for behavior, outcome in outcome_counts:
                assert outcome in (EXPECTED_OUTCOMES[behavior], "429"), behavior
            wait_until(lambda: is_idle(port))
            descriptor_counts.append(server.process.num_fds())
            print(f"RSS after wave {seed}: {server.process.memory_info().rss / 2**20:.0f} MiB")
        wait_until(lambda: server.process.num_fds() <= descriptor_counts[0])
