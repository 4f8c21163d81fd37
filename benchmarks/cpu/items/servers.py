"""Compares `pluton serve` with llama.cpp and `transformers serve`, through the `openai` client.

Sixteen clients send GSM8K questions after one system prompt, for greedy replies. A first round
of short replies leaves that prompt in every cache, and in each of llama.cpp's slots. The later
rounds are timed, and then one client alone.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.common import workloads
from benchmarks.common.processes import BIN, PLUTON, Metrics, start_server
from benchmarks.cpu.items import weights
from benchmarks.cpu.machine import DTYPE, count_forward_flops, is_generic_llama_build
from benchmarks.cpu.runner import (
    GRANITE,
    SMOL,
    SUFFIX,
    BenchmarkTrial,
    Item,
    Run,
    RunSkipped,
    Target,
    build_grid,
)
from pluton.envs.hosting.workers import get_core_count

CLIENT_COUNT, FIRST_REPLY_TOKENS, SLOT_TOKENS = 16, 4, 1024


def validate_server_build(trial: BenchmarkTrial) -> None:
    """A generic llama.cpp build, such as conda-forge's, is too slow to be a fair peer."""
    if is_generic_llama_build(trial.log.read_text(errors="replace")):
        raise RunSkipped("--llama-server was built without AVX2; build it with -DGGML_NATIVE=ON")


async def _measure_round(
    port: int, model: str, chats: list[Any], clients: int, max_tokens: int
) -> Metrics:
    """Each client sends the next pending chat as soon as it receives its reply."""
    import openai

    url, pending_chats = f"http://127.0.0.1:{port}/v1", iter(chats)
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=1800)

    async def run_client() -> int:
        tokens = 0
        for chat in pending_chats:
            reply = await client.chat.completions.create(
                model=model, messages=chat, temperature=0, max_tokens=max_tokens
            )
            tokens += reply.usage.completion_tokens
        return tokens

    async with client:
        start_time = time.perf_counter()
        tokens = sum(await asyncio.gather(*(run_client() for _ in range(clients))))
        return {"work": tokens, "seconds": time.perf_counter() - start_time}


@dataclass(frozen=True)
class ServerWorkload:
    model: str
    examples: int
    max_tokens: int

    def measure_server(self, trial: BenchmarkTrial, *cli_arguments: Any) -> Metrics:
        clients, max_tokens = (
            trial.select_size(CLIENT_COUNT, 2),
            trial.select_size(self.max_tokens, 8),
        )
        concurrent_count, sequential_count = (
            clients * trial.scale_count(1, 1),
            trial.scale_count(3, 1),
        )
        examples, name = trial.select_size(self.examples, 1), str(trial.get_model_path(self.model))
        rows = workloads.build_prompts(
            trial.options.offset, clients + concurrent_count + sequential_count, examples
        )
        chats = [row["prompt"] for row in rows]
        with start_server(cli_arguments, trial.log, timeout=trial.timeout) as (port, server):
            parts = {"start": {"work": 1, "seconds": server.elapsed_seconds}}
            validate_server_build(trial)
            for part, *sizes in (
                ("first", chats[:clients], clients, FIRST_REPLY_TOKENS),
                ("many", chats[clients:-sequential_count], clients, max_tokens),
                ("one", chats[-sequential_count:], 1, max_tokens),
            ):
                parts[part] = asyncio.run(_measure_round(port, name, *sizes))
        parts["first"]["work"] = 1
        return server.get_metrics() | parts["many"] | {"parts": parts}

    def measure_pluton(self, trial: BenchmarkTrial, int8: bool) -> Metrics:
        metrics = self.measure_server(
            trial, PLUTON, "serve", trial.get_model_path(self.model), *["--int8"] * int8
        )
        if not int8:  # the peak FLOP/s does not apply to int8 matmuls
            for part in (metrics["parts"]["many"], metrics["parts"]["one"]):
                part["flops"] = count_forward_flops(
                    trial.read_model_config(self.model), part["work"], part["work"]
                )
        return metrics

    def measure_llama(
        self, trial: BenchmarkTrial, kind: str, slots: int, options: str = ""
    ) -> Metrics:
        if not trial.options.llama_server:
            raise RunSkipped("it needs --llama-server")
        file = trial.bench.require_metrics(weights.build_export_run(self.model, f"gguf:{kind}"))[
            "file"
        ]
        sizes = ["-t", get_core_count(), "-np", slots, "-c", slots * SLOT_TOKENS]
        return self.measure_server(
            trial, trial.options.llama_server, "-m", file, *sizes, *options.split()
        )

    def measure_transformers(self, trial: BenchmarkTrial, continuous_batching: bool) -> Metrics:
        cli_arguments = [
            BIN / "transformers",
            "serve",
            trial.get_model_path(self.model),
            "--dtype",
            DTYPE,
        ]
        return self.measure_server(
            trial, *cli_arguments, *["--continuous-batching"] * continuous_batching
        )


def _list_llama_items(
    workload: ServerWorkload, int8: bool, seconds: tuple[int, int]
) -> Iterator[Item]:
    kind, name = "Q8_0" if int8 else "F16", f"serve{'-int8' * int8}{SUFFIX[workload.model]}"
    pluton_run = Run(name, partial(workload.measure_pluton, int8=int8), seconds[0])
    sweep = build_grid(options=("--kv-unified", "--flash-attn on", "--flash-attn off"))
    measure_peer, setting = partial(workload.measure_llama, kind=kind), {"slots": CLIENT_COUNT}
    peer = Run(f"{name}-llama", measure_peer, seconds[1], f"llama.cpp {kind}", setting, sweep)
    for part, description, unit, target in (
        ("one", "one client", "tokens", 1),
        ("many", "16 clients with a shared prefix", "tokens", 2),
        ("first", "their first round, with empty caches", None, 0),
        ("start", "until it answers", None, 0),
    ):
        speed_target = Target("speed", target) if target and int8 else None
        title = f"`pluton serve{' --int8' * int8}`, {description}"
        yield Item(
            f"{name}-{part}",
            title,
            "HTTP",
            workload.model,
            pluton_run,
            peer,
            unit,
            speed_target,
            part,
        )


def list_items() -> Iterator[Item]:
    smol = ServerWorkload(SMOL, workloads.FEW_SHOT_COUNT, 128)
    # llama.cpp computes the prefix once for each slot, so the larger model gets a shorter one.
    for load, seconds in ((smol, (20, 48)), (ServerWorkload(GRANITE, 1, 64), (24, 48))):
        for int8 in (False, True):
            yield from _list_llama_items(load, int8, seconds)
    setting = {"continuous_batching": True}
    sweep = [{"continuous_batching": False}]
    peer = Run("serve-hf", smol.measure_transformers, 180, "`transformers serve`", setting, sweep)
    for item in list(_list_llama_items(smol, False, (20, 48)))[:2]:
        yield replace(item, name=f"{item.name}-hf", peer=peer, target=None, is_extra=True)
