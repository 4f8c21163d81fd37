"""Formats the results as one Markdown table."""

# ruff: noqa: RUF001

from collections.abc import Sequence
from typing import Any

from benchmarks.common.processes import Metrics
from benchmarks.cpu.runner import Item, Run

START_MARKER, END_MARKER = "<!-- table: start -->", "<!-- table: end -->"
COLUMNS = (
    *("Work", "Interface", "Model", "Pluton", "Baseline", "Baseline result", "Ratio"),
    *("Target", "Result", "MFU", "Peak GiB", "Whole process, s"),
)
_TARGET_FORMATS = {
    "speed": "{:g}×",
    "share": "{:.0%}",
    "memory": "≤ {:.2f}×",
    "seconds": "≤ {:g} s",
}

Result = dict[str, Any]


def has_failed(result: Result) -> bool:
    return any("failed" in result.get(side, ()) for side in ("ours", "peer"))


def _format_number(value: float) -> str:
    """Formats three significant digits, or the entire integer part if it is longer."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _compute_target_values(result: Result) -> dict[str, float]:
    """Returns the quantities that targets refer to, as far as the completed runs provide them."""
    pluton_metrics, peer, values = result["ours"], result.get("peer", {}), {}
    if "seconds" not in pluton_metrics:
        return values
    values["seconds"] = pluton_metrics["seconds"] / pluton_metrics["work"]
    if result.get("limit"):
        values["share"] = pluton_metrics["flops"] / pluton_metrics["seconds"] / result["limit"]
    if "seconds" in peer:
        values["speed"] = peer["seconds"] / peer["work"] / values["seconds"]
        values["memory"] = pluton_metrics["peak_gib"] / peer["peak_gib"]
    return values


def _format_result(item: Item, side: Metrics) -> str:
    if "seconds" not in side:
        return "failed" if "failed" in side else "not run"
    if item.target and item.target.metric == "memory":
        return f"{side['peak_gib']:.2f} GiB"
    if item.unit:
        return f"{_format_number(side['work'] / side['seconds'])} {item.unit}/s"
    seconds = side["seconds"] / side["work"]
    return (
        f"{_format_number(seconds)} s" if seconds >= 0.1 else f"{_format_number(1000 * seconds)} ms"
    )


def _format_scaling(large: Metrics, small: Metrics) -> str:
    if "seconds" not in large or "seconds" not in small:
        return ""
    time, memory = (large[key] / small[key] for key in ("seconds", "peak_gib"))
    return f"; {time:.1f}× the time and {memory:.1f}× the memory"


def _format_peer(run: Run, side: Metrics) -> str:
    setting = side.get("setting", run.setting).items()
    labels = (key if value is True else f"{key} {value}" for key, value in setting if value)
    return ", ".join([run.label, *(label.replace("_", " ") for label in labels)])


def _format_verdict(item: Item, result: Result, measures: dict[str, float]) -> str:
    if has_failed(result):
        return "**failed**"
    if not item.target or (value := measures.get(item.target.metric)) is None:
        return ""
    is_lower_bound = item.target.metric in ("speed", "share")
    is_met = value >= item.target.value if is_lower_bound else value <= item.target.value
    return "met" if is_met else "**short**"


def format_cells(item: Item, results: dict[str, Result]) -> list[str]:
    result = results[item.name]
    pluton_metrics, peer, measures = (
        result["ours"],
        result.get("peer", {}),
        _compute_target_values(result),
    )
    ratio = measures.get("memory" if item.target and item.target.metric == "memory" else "speed")

    def format_both_sides(key: str, format_spec: str) -> str:
        sides = (pluton_metrics, peer) if key in peer else (pluton_metrics,)
        return " / ".join(format(side[key], format_spec) if key in side else "?" for side in sides)

    return [
        item.title,
        item.interface,
        item.model.rpartition("/")[2].removesuffix("-Instruct"),
        _format_result(item, pluton_metrics)
        + _format_scaling(pluton_metrics, results.get(item.base_item_name, {}).get("ours", {})),
        _format_peer(item.peer, peer) if item.peer else "",
        _format_result(item, peer) if item.peer else "",
        f"{ratio:.2f}×" if ratio else "",
        _TARGET_FORMATS[item.target.metric].format(item.target.value) if item.target else "",
        _format_verdict(item, result, measures),
        f"{measures['share']:.0%}" if "share" in measures else "",
        format_both_sides("peak_gib", ".2f"),
        format_both_sides("whole_seconds", ".1f"),
    ]


def render_table(items: Sequence[Item], results: dict[str, Result]) -> str:
    measured_items = [item for item in items if item.name in results]
    item_results = [results[item.name] for item in measured_items]
    all_rows = [
        COLUMNS,
        ["---"] * len(COLUMNS),
        *(format_cells(item, results) for item in measured_items),
    ]
    # Targets appear only in the progress output.
    indices = [index for index, name in enumerate(COLUMNS) if name not in ("Target", "Result")]
    rows = [[row[index] for index in indices] for row in all_rows]
    # A description that lacks only llama.cpp is not another machine.
    machines = sorted({result["machine"] for result in item_results})
    notes = [m for m in machines if not any(o != m and o.startswith(m[:-1]) for o in machines)]
    if peak_gflops := sorted(
        {round(result["limit"] / 1e9) for result in item_results if result.get("limit")}
    ):
        span = f"{peak_gflops[0]:,}" + f" to {peak_gflops[-1]:,}" * (len(peak_gflops) > 1)
        notes.append(f"Peak matmul throughput was {span} GFLOP/s.")
    if any(result["options"]["tiny_inputs"] for result in item_results):
        notes.append("**Some inputs were tiny, so these figures only show that the suite runs.**")
    return "\n".join([" ".join(notes), "", *(f"| {' | '.join(row)} |" for row in rows)])


def replace_table(page: str, table: str) -> str:
    before, start, rest = page.partition(START_MARKER)
    _, end, after = rest.partition(END_MARKER)
    if not (start and end):
        raise ValueError(f"the page needs the lines {START_MARKER} and {END_MARKER}")
    return f"{before}{START_MARKER}\n\n{table}\n\n{END_MARKER}{after}"
