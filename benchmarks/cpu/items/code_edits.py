"""One client edits functions through `pluton serve`, compared with llama.cpp with and without
n-gram speculation.

Each request has a different HumanEval function of about 300 tokens. The seconds include prefill.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from benchmarks.common import workloads
from benchmarks.common.processes import PLUTON, Metrics, start_server
from benchmarks.cpu.items import weights
from benchmarks.cpu.items.servers import validate_server_build
from benchmarks.cpu.runner import GRANITE, BenchmarkTrial, Item, Run, RunSkipped, Target, build_grid
from pluton.envs.hosting.workers import get_core_count

MAX_TOKENS, CONTEXT_LENGTH = 512, 2048
MIN_SIMILARITY = 0.8  # of a reply to the original function
_ATTENTION_OPTIONS = ("--flash-attn on", "--flash-attn off")
_NGRAM_OPTIONS = (
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 16",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 4 --spec-ngram-map-k-size-m 16",
    "--spec-type ngram-map-k4v --spec-ngram-map-k4v-size-n 4 --spec-ngram-map-k4v-size-m 16",
    "--spec-type ngram-mod",
    "--spec-type ngram-cache",
)


def _measure_edits(trial: BenchmarkTrial, command: Sequence[Any]) -> Metrics:
    import openai

    edits = workloads.list_function_edits(trial.scale_count(3, 1))
    token_count, seconds = 0, 0.0
    with (
        start_server(command, trial.log, timeout=trial.timeout) as (port, server),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as api,
    ):
        validate_server_build(trial)
        create = partial(api.chat.completions.create, model=GRANITE, temperature=0)
        # The warm-up also copies text, so that it loads any kernel that verifies drafts.
        warm_up = "Repeat this sentence: The quick brown fox jumps over the lazy dog by the river."
        create(messages=[workloads.build_message("user", warm_up)], max_tokens=16)
        for source, prompt in edits:
            start_time = time.perf_counter()
            reply = create(
                messages=[workloads.build_message("user", prompt)],
                max_tokens=trial.select_size(MAX_TOKENS, 8),
            )
            seconds += time.perf_counter() - start_time
            token_count += reply.usage.completion_tokens
            text = reply.choices[0].message.content or ""
            similarity = SequenceMatcher(None, source, text, autojunk=False).ratio()
            if similarity < MIN_SIMILARITY and not trial.options.tiny_inputs:
                raise RuntimeError(
                    f"The reply's similarity to the function is {similarity:.2f}, "
                    f"under {MIN_SIMILARITY}: {text!r}"
                )
    return server.get_metrics() | {"work": token_count, "seconds": seconds}


def _measure_pluton(int8: bool, trial: BenchmarkTrial) -> Metrics:
    command = [
        PLUTON,
        "serve",
        trial.get_model_path(GRANITE),
        "--name",
        GRANITE,
        *["--int8"] * int8,
    ]
    return _measure_edits(trial, command)


def _measure_llama(
    quantization: str, trial: BenchmarkTrial, slots: int, options: str = ""
) -> Metrics:
    if not trial.options.llama_server:
        raise RunSkipped("it needs --llama-server")
    model_path = trial.bench.require_metrics(
        weights.build_export_run(GRANITE, f"gguf:{quantization}")
    )["file"]
    command = [trial.options.llama_server, "-m", model_path, "-t", get_core_count()]
    command += ["-np", slots, "-c", slots * CONTEXT_LENGTH, *options.split()]
    return _measure_edits(trial, command)


def list_items() -> Iterator[Item]:
    for int8, quantization in ((True, "Q8_0"), (False, "F16")):
        name, measure_llama = f"serve-edit{'-int8' * int8}", partial(_measure_llama, quantization)
        title = f"`pluton serve{' --int8' * int8}`, one client edits a function"
        pluton = Run(name, partial(_measure_pluton, int8), 20)
        label, sweep = f"llama.cpp {quantization}", build_grid(options=_ATTENTION_OPTIONS)
        plain = Run(f"{name}-llama", measure_llama, 55, label, {"slots": 1}, sweep)
        item = Item(name, title, "HTTP", GRANITE, pluton, plain, "tokens", Target("speed", 2))
        yield item
        setting, sweep = (
            {"slots": 1, "options": _NGRAM_OPTIONS[2]},
            build_grid(options=_NGRAM_OPTIONS),
        )
        ngram = Run(f"{name}-llama-ngram", measure_llama, 30, label, setting, sweep)
        yield replace(item, name=f"{name}-ngram", peer=ngram, target=None)
