"""Times the `search` environment's index, on 100-word documents with Zipf frequencies."""

import asyncio
import random
import time
from collections.abc import Iterator
from itertools import accumulate

from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.runner import BenchmarkTrial, Item, Run

_QUERY_COUNT = 512


def time_search_index(size: int, seed: int) -> Metrics:
    from pluton.envs.search.corpus import Bm25Backend

    rng, cli_arguments = random.Random(seed), [f"w{rank}" for rank in range(50_000)]
    zipf = list(accumulate(1 / rank for rank in range(1, len(cli_arguments) + 1)))
    texts = [" ".join(rng.choices(cli_arguments, cum_weights=zipf, k=100)) for _ in range(size)]
    parts = {}
    for state in ("new", "stored"):
        seconds, corpus = time_call(lambda: Bm25Backend((("", text) for text in texts), 2000))
        parts[state] = {"seconds": seconds, "work": size}

    async def search_all() -> Metrics:
        start_time, max_stall_seconds = time.perf_counter(), 0.0
        searches = asyncio.gather(*(corpus.search(text[:40], 5) for text in texts[:_QUERY_COUNT]))
        while not searches.done():
            sleep_start_time = time.perf_counter()
            await asyncio.sleep(0.001)
            max_stall_seconds = max(max_stall_seconds, time.perf_counter() - sleep_start_time)
        queries = {"seconds": time.perf_counter() - start_time, "work": len(searches.result())}
        return {"queries": queries, "wait": {"seconds": max_stall_seconds}}

    return {"parts": parts | asyncio.run(search_all())}


def _measure_search(trial: BenchmarkTrial) -> Metrics:
    size = trial.scale_count(100_000, 20)
    return trial.with_empty_cache().call(time_search_index, size=size, seed=trial.options.offset)


def list_items() -> Iterator[Item]:
    pluton_run = Run("search", _measure_search, 12)
    for part, title, unit in (
        ("new", "Indexing 100,000 documents for search", "documents"),
        ("stored", "Opening their stored index", "documents"),
        ("queries", "512 searches at once", "searches"),
        ("wait", "The event loop's longest wait during them", None),
    ):
        yield Item(f"search-{part}", title, "Python", "", pluton_run, unit=unit, part=part)
