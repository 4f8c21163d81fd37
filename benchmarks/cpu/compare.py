"""Compares Pluton's side of benchmark items between this checkout and a baseline checkout.

    PLUTON_DATA=DIR python -m benchmarks.cpu.compare BASELINE --out runs/compare.jsonl

Both sides use this checkout's benchmark code and Python environment, and their own `src`. A round
measures each run once on each side, and the side that goes first alternates (ABBA). No peer runs.
Results are appended to `--out`. A later command with the same file adds rounds to them.

The baseline must provide the modules and names that the benchmarks import, so it must be later
than 0.6.0, which has another module layout.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.common.processes import PLUTON, Metrics, run_command, run_in_subprocess
from benchmarks.cpu import catalog
from benchmarks.cpu.runner import OFFSET, BenchmarkRunner, Item, Options, Run

ENGINE_ITEMS = r"^(grpo-(?!uneven)|serve-(?!edit)|generate|eval|judge)"
SIDES = ("baseline", "current")
MIN_RATIO = 0.95
LAYOUT_MARKER = "pluton/engine/builder.py"  # absent from the module layout of 0.6.0 and earlier

Record = dict[str, Any]  # one line of the output file


def get_package_directory() -> Metrics:
    import pluton

    return {"directory": str(Path(pluton.__file__).resolve().parent)}


def validate_imports(source_directory: Path, scratch: Path) -> None:
    """Checks that both kinds of subprocess, Python calls and the CLI, import `source_directory`."""
    expected, log_path = source_directory / "pluton", scratch / "imports.log"
    actual = run_in_subprocess("benchmarks.cpu.compare:get_package_directory", {}, log_path)[
        "directory"
    ]
    if actual != str(expected):
        raise RuntimeError(f"A subprocess imported pluton from {actual}; expected {expected}.")
    run_command([PLUTON, "--help"], log_path, variables={"PYTHONVERBOSE": "1"})
    if str(expected / "__init__.py") not in log_path.read_text():
        raise RuntimeError(f"{PLUTON} did not import pluton from {expected}.")


def is_memory_item(item: Item) -> bool:
    return bool(item.target and item.target.metric == "memory")


def select_items(pattern: str) -> list[Item]:
    """Omits extra items unless only they match, and items that differ only in their peer."""
    matches = [item for item in catalog.list_items() if re.search(pattern, item.name)]
    unique: dict[object, Item] = {}
    for item in [item for item in matches if not item.is_extra] or matches:
        unique.setdefault((item.pluton_run.name, item.part, is_memory_item(item)), item)
    return list(unique.values())


def list_values(item: Item, side: str, records: Sequence[Record]) -> list[float]:
    """Returns the item's GiB, rate or seconds from each successful run of `side`."""
    values = []
    for record in records:
        metrics = record["figures"]
        if (record["run"], record["side"]) != (
            item.pluton_run.name,
            side,
        ) or "seconds" not in metrics:
            continue
        metrics = metrics | metrics.get("parts", {}).get(item.part, {})
        rate = metrics["work"] / metrics["seconds"]
        values.append(
            metrics["peak_gib"] if is_memory_item(item) else rate if item.unit else 1 / rate
        )
    return values


def compute_ratio(item: Item, records: Sequence[Record]) -> float | None:
    """Returns the ratio of the medians, which is above 1 if the current checkout is better."""
    baseline, current = (list_values(item, side, records) for side in SIDES)
    if not (baseline and current):
        return None
    ratio = statistics.median(current) / statistics.median(baseline)
    return ratio if item.unit and not is_memory_item(item) else 1 / ratio


def format_row(item: Item, records: Sequence[Record]) -> str:
    unit = "GiB" if is_memory_item(item) else f"{item.unit}/s" if item.unit else "s"
    values = [list_values(item, side, records) for side in SIDES]
    medians = [f"{statistics.median(side):.4g} {unit}" if side else "none" for side in values]
    ratio = compute_ratio(item, records)
    ratio_text = "" if ratio is None else f"{ratio:.3f}" + " **regression**" * (ratio < MIN_RATIO)
    counts = " / ".join(str(len(side)) for side in values)
    return f"| {' | '.join([item.name, *medians, ratio_text, counts])} |"


class Comparison:
    def __init__(
        self, items: list[Item], sources: dict[str, Path], options: Options, output_path: Path
    ) -> None:
        self.items, self._sources, self._options = items, sources, options
        self._output_path, self._python_path = output_path, os.environ.get("PYTHONPATH")
        self._context = {"options": asdict(options), "baseline": str(sources["baseline"])}
        self._context = json.loads(json.dumps(self._context))
        lines = output_path.read_text().splitlines() if output_path.exists() else []
        self.records: list[Record] = list(map(json.loads, lines))
        if any(record["context"] != self._context for record in self.records):
            raise ValueError(
                f"--out {output_path} has results of other options or another baseline"
            )

    def _select_side(self, side: str) -> None:
        paths = [str(self._sources[side]), *filter(None, [self._python_path])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    def validate_sides(self) -> None:
        for side in SIDES:
            self._select_side(side)
            with tempfile.TemporaryDirectory() as scratch:
                validate_imports(self._sources[side], Path(scratch))
            print(f"The {side} side imports {self._sources[side]}.", flush=True)

    def _list_records(self, run: Run) -> list[Record]:
        return [record for record in self.records if record["run"] == run.name]

    def _list_items(self, run: Run) -> list[Item]:
        return [item for item in self.items if item.pluton_run.name == run.name]

    def _measure_side(self, run: Run, side: str) -> None:
        self._select_side(side)
        with tempfile.TemporaryDirectory() as scratch:
            metrics = BenchmarkRunner(self._options, Path(scratch)).get_metrics(run)
        record = {"run": run.name, "side": side, "figures": metrics, "context": self._context}
        self.records.append(record)
        with self._output_path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def measure_round(self, deadline: float) -> None:
        """Starts with unmeasured runs, then the lowest ratios. Skips a run whose last pair of
        measurements took longer than the time left until `deadline`."""

        def get_lowest_ratio(run: Run) -> float:
            return min(compute_ratio(item, self.records) or 0 for item in self._list_items(run))

        runs = {item.pluton_run.name: item.pluton_run for item in self.items}.values()
        for run in sorted(runs, key=get_lowest_ratio):
            previous = self._list_records(run)
            seconds = sum(record["figures"].get("whole_seconds", 0) for record in previous[-2:])
            if time.monotonic() + seconds > deadline:
                continue
            for side in SIDES[::-1] if len(previous) // 2 % 2 else SIDES:
                self._measure_side(run, side)
            rows = (format_row(item, self.records) for item in self._list_items(run))
            print(*rows, sep="\n", flush=True)


def main() -> None:
    """Exits with 1 if a run fails or a row has no ratio. A regression is only marked."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("baseline", type=Path, help="a checkout that contains src/pluton")
    add("--only", default=ENGINE_ITEMS, metavar="REGEX", help="by default %(default)s")
    add("--rounds", type=int, default=2, help="0 only prints the stored results")
    add("--minutes", type=float, default=float("inf"), help="skip runs that would end later")
    add("--out", type=Path, default=Path("runs/compare.jsonl"))
    add("--offset", type=int, default=OFFSET, help="the first row of data")
    add("--steps", type=int, help="timed steps of each training run")
    add("--skip-warm-up", action="store_true", help="run no warm-up step in GRPO items")
    add("--tiny", action="store_true", help="test this script, on random models")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    sources = {
        "baseline": (arguments.baseline / "src").resolve(),
        "current": Path(__file__).resolve().parents[2] / "src",
    }
    if not (sources["baseline"] / LAYOUT_MARKER).exists():
        parser.error(
            f"{arguments.baseline} does not contain src/{LAYOUT_MARKER}; "
            "the baseline must be a checkout with this module layout, so later than 0.6.0"
        )
    if "PLUTON_DATA" not in os.environ:
        parser.error("set PLUTON_DATA to the directory of public data; see docs/development.md")
    options = Options(
        offset=arguments.offset,
        steps=arguments.steps,
        tiny=arguments.tiny,
        tiny_inputs=arguments.tiny,
        skip_warm_up=arguments.skip_warm_up,
    )
    try:
        comparison = Comparison(select_items(arguments.only), sources, options, arguments.out)
    except (re.error, ValueError) as error:
        parser.error(str(error))
    if not comparison.items:
        parser.error(f"--only {arguments.only!r} matches no item; see benchmarks.cpu.suite --list")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    comparison.validate_sides()
    stored_count = len(comparison.records)
    for _ in range(arguments.rounds):
        comparison.measure_round(deadline)
    items, records = comparison.items, comparison.records
    print(
        "\n| Item | Baseline | Current | Ratio (above 1 is better) | Runs |",
        "|---" * 5 + "|",
        sep="\n",
    )
    print(*(format_row(item, records) for item in items), sep="\n")
    has_failed = any("failed" in record["figures"] for record in records[stored_count:])
    sys.exit(has_failed or any(compute_ratio(item, records) is None for item in items))


if __name__ == "__main__":
    main()
