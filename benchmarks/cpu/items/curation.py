"""Compares `pluton curate` with a `datasets` pipeline.

Each side is timed from process start until shuffled Parquet is on disk.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.common.processes import Metrics
from benchmarks.cpu.runner import BenchmarkTrial, Item, Run
from pluton.envs.hosting.workers import get_core_count

CHAT_COUNT = 30_000


@dataclass(frozen=True)
class CurationWorkload:
    mix: str
    scale: int = 1

    def _write_input(self, trial: BenchmarkTrial) -> tuple[Path, int]:
        count = self.scale * trial.scale_count(CHAT_COUNT, 50)

        def write_input(directory: Path) -> None:
            sizes = {"mix": self.mix, "count": count, "seed": trial.options.offset}
            trial.call(
                "benchmarks.cpu.synthetic_chats:write_chats",
                path=directory / "chats.jsonl",
                **sizes,
            )

        return trial.bench.get_or_create_directory(
            f"chats-{self.mix}-{count}", write_input
        ) / "chats.jsonl", count

    def measure_pluton(
        self, trial: BenchmarkTrial, extra_arguments: tuple[str, ...] = ()
    ) -> Metrics:
        file, count = self._write_input(trial)
        return trial.run_pluton(
            "curate", file, "--out", trial.directory / "out", *extra_arguments
        ) | {"work": count}

    def measure_datasets(self, trial: BenchmarkTrial, checks: str) -> Metrics:
        file, count = self._write_input(trial)
        arguments = {"path": file, "out": trial.directory / "out", "processes": get_core_count()}
        metrics = trial.call(
            "benchmarks.cpu.peers.hf_datasets:curate_chats", checks=checks, **arguments
        )
        return metrics | {"work": count}


def list_items() -> Iterator[Item]:
    setting, sweep = {"checks": "Pluton's"}, [{"checks": "plain"}]
    for name, title, chats, seconds in (
        ("curate", "`pluton curate`, 30,000 short chats", CurationWorkload("short"), (4, 4)),
        ("curate-10x", "The same on 300,000", CurationWorkload("short", 10), (13, 15)),
        ("curate-long", "`pluton curate`, 30,000 long chats", CurationWorkload("long"), (7, 8)),
    ):
        pluton_run = Run(name, chats.measure_pluton, seconds[0])
        peer = Run(
            f"{name}-datasets", chats.measure_datasets, seconds[1], "`datasets`", setting, sweep
        )
        base_item_name = "curate" if chats.scale > 1 else None
        yield Item(name, title, "CLI", "", pluton_run, peer, "chats", base_item_name=base_item_name)
    pluton_run = Run(
        "curate-near",
        partial(
            CurationWorkload("short").measure_pluton, extra_arguments=("--near-duplicates=0.8",)
        ),
        4,
    )
    yield Item(
        pluton_run.name,
        "30,000 short chats, with `--near-duplicates`",
        "CLI",
        "",
        pluton_run,
        unit="chats",
    )
