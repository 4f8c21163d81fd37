"""Latency of short CLI commands, measured as the process's wall time."""

from collections.abc import Iterator
from functools import partial

from benchmarks.common import workloads
from benchmarks.common.processes import BIN, Metrics
from benchmarks.cpu.runner import SMOL, BenchmarkTrial, Item, Run, Target
from benchmarks.cpu.stages import ROWS_FILE, write_recipe


def _measure_help(program: str, repeat_count: int, trial: BenchmarkTrial) -> Metrics:
    """Returns the median, which excludes a first start with a cold page cache."""
    runs = [
        trial.run_command(BIN / program, "--help")
        for _ in range(trial.select_size(repeat_count, 1))
    ]
    return sorted(runs, key=lambda metrics: metrics["seconds"])[len(runs) // 2]


def _write_chats(trial: BenchmarkTrial, count: int) -> None:
    workloads.write_jsonl(
        trial.directory / ROWS_FILE, workloads.build_short_chats(trial.options.offset, count)
    )


def _measure_inspect(trial: BenchmarkTrial) -> Metrics:
    _write_chats(trial, trial.scale_count(1000, 5))
    return trial.run_pluton(
        "inspect", trial.directory / ROWS_FILE, "--model", trial.get_model_path(SMOL)
    )


def _measure_plan(scale: int, trial: BenchmarkTrial) -> Metrics:
    _write_chats(trial, scale * trial.scale_count(400, 5))
    recipe = write_recipe(trial, trial.get_model_path(SMOL), {"kind": "sft", "data": ROWS_FILE})
    return trial.run_pluton("plan", recipe, "--out", trial.directory / "run")


def list_items() -> Iterator[Item]:
    pluton_run = Run("help", partial(_measure_help, "pluton", 9), 3)
    peer = Run("help-trl", partial(_measure_help, "trl", 3), 12, "`trl --help`")
    yield Item(
        "help", "`pluton --help`", "CLI", "", pluton_run, peer, target=Target("seconds", 0.3)
    )
    yield Item("inspect", "`pluton inspect`", "CLI", SMOL, Run("inspect", _measure_inspect, 2))
    pluton_run = Run("plan", partial(_measure_plan, 1), 7)
    yield Item(pluton_run.name, "`pluton plan`, SFT on 400 chats", "CLI", SMOL, pluton_run)
    pluton_run = Run("plan-10x", partial(_measure_plan, 10), 8)
    yield Item(pluton_run.name, "The same on 4,000", "CLI", SMOL, pluton_run, base_item_name="plan")
