"""Compares the math verifier with Math-Verify, and measures sandbox overhead."""

import asyncio
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.common.processes import Metrics, time_call
from benchmarks.common.workloads import (
    Row,
    list_attempts,
    read_public_rows,
    read_rows_file,
    slice_rows,
    write_jsonl,
)
from benchmarks.cpu.runner import BenchmarkTrial, Item, Run, RunSkipped, Target

_TESTS = {
    "input": ({"tests": {"inputs": ["2"], "outputs": ["4"]}}, "print(2 * int(input()))"),
    "function": ({"test_list": ["assert double(2) == 4"]}, "def double(n): return 2 * n"),
}


def _build_gsm8k_rows(scale: int, trial: BenchmarkTrial) -> list[Row]:
    rows = [
        {"answer": row["ground_truth"].rpartition("A: ")[2], "response": attempt["solution"]}
        for row in read_public_rows("judge/gsm8k_model_solutions.jsonl.gz")
        for attempt in list_attempts(row)
    ]
    return slice_rows(rows, trial.options.offset, scale * trial.scale_count(450, 4))


def _build_formula_rows(trial: BenchmarkTrial) -> list[Row]:
    """Returns wrong answers, which string comparison cannot decide."""
    problems = read_public_rows("math/math500.jsonl.gz")
    rows = [
        {"answer": row["answer"], "response": problems[index - shift]["solution"]}
        for shift in (1, 2, 3)
        for index, row in enumerate(problems)
    ]
    return slice_rows(rows, trial.options.offset, trial.scale_count(500, 4))


def run_math_verify(file: str) -> Metrics:
    from math_verify import parse, verify

    for row in read_rows_file(file):
        verify(parse(f"${row['answer']}$"), parse(row["response"]))
    return {}


def _measure_score(
    build_rows: Callable[[BenchmarkTrial], list[Row]], use_pluton: bool, trial: BenchmarkTrial
) -> Metrics:
    """Measures the process's wall time."""
    file = write_jsonl(trial.directory / "rows.jsonl", input_rows := build_rows(trial))
    if use_pluton:
        return trial.run_pluton("score", file, "--env", "math") | {"work": len(input_rows)}
    return trial.call(run_math_verify, file=file) | {"work": len(input_rows)}


def _time_median(function: Callable[[], object], rounds: int) -> Metrics:
    return {"seconds": statistics.median(time_call(function)[0] for _ in range(rounds))}


def time_python_startup(rounds: int) -> Metrics:
    from pluton.envs.sandbox import python

    # Without `site`, so that the packages installed here do not slow it.
    return _time_median(
        partial(subprocess.run, python("-I", "-S", "-c", "pass"), check=True), rounds
    )


def time_sandboxed_tests(rounds: int) -> Metrics:
    from pluton.core.messages import Message
    from pluton.envs.code.env import CodeSettings

    environment = CodeSettings(data=Path("unread")).open()

    def grade_reply(task: Row, reply: str) -> None:
        assert asyncio.run(environment.grade(task, Message("assistant", reply))).reward == 1

    return {
        "parts": {
            name: _time_median(partial(grade_reply, *test), rounds) for name, test in _TESTS.items()
        }
    }


def time_episode_starts(rounds: int) -> Metrics:
    from pluton.envs.sandbox import Description, Machine
    from pluton.envs.terminal.env import TerminalSettings

    terminal = TerminalSettings(check_solutions=False).open()

    async def time_start(row: Row) -> tuple[float, float]:
        episode, start_time = terminal.episode(row), time.perf_counter()
        machine = await Machine.start(Description())
        sandbox_ready_time = time.perf_counter()
        await episode.start()
        end_time = time.perf_counter()
        await machine.close()
        await episode.close()
        return sandbox_ready_time - start_time, end_time - sandbox_ready_time

    async def time_all_starts() -> list[tuple[float, float]]:
        return [
            await time_start(row.values) for row in slice_rows(terminal.list_all_rows(), 0, rounds)
        ]

    empty, task = map(statistics.median, zip(*asyncio.run(time_all_starts()), strict=True))
    return {"parts": {"empty": {"seconds": empty}, "task": {"seconds": task}}}


def _measure_rounds(function: Callable[[int], Metrics], trial: BenchmarkTrial) -> Metrics:
    if not shutil.which("bwrap"):
        raise RunSkipped("it needs bubblewrap")
    return trial.call(function, rounds=trial.scale_count(40, 2))


def list_items() -> Iterator[Item]:
    for name, title, rows, seconds in (
        ("score", "`pluton score`, 450 GSM8K solutions", partial(_build_gsm8k_rows, 1), 2),
        ("score-10x", "The same on 4,500", partial(_build_gsm8k_rows, 10), 4),
        ("score-formulas", "`pluton score`, 500 wrong MATH-500 formulas", _build_formula_rows, 4),
    ):
        pluton_run = Run(name, partial(_measure_score, rows, True), seconds)
        peer = Run(
            f"{name}-math-verify", partial(_measure_score, rows, False), seconds, "Math-Verify"
        )
        base_item_name = "score" if name == "score-10x" else None
        yield Item(name, title, "CLI", "", pluton_run, peer, "rows", base_item_name=base_item_name)
    pluton_run = Run("sandbox", partial(_measure_rounds, time_sandboxed_tests), 4)
    peer = Run(
        "bare-python",
        partial(_measure_rounds, time_python_startup),
        1,
        "Python's start, with no sandbox",
    )
    for part, method in (("input", "standard input"), ("function", "function")):
        name, title = f"sandbox-{part}", f"A sandboxed test, by {method}"
        yield Item(name, title, "Python", "", pluton_run, peer, None, Target("seconds", 0.05), part)
    pluton_run, target = (
        Run("episodes", partial(_measure_rounds, time_episode_starts), 6),
        Target("seconds", 0.2),
    )
    for part, subject in (("empty", "an empty sandbox"), ("task", "a terminal task")):
        name, title = f"episode-{part}", f"Starting {subject}"
        yield Item(name, title, "Python", "", pluton_run, target=target, part=part)
