import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.common import processes
from benchmarks.cpu import catalog, runner, table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def measure_cells(tmp_path):
    """Returns a function that measures an item and returns its table cells by column."""

    def measure_item(measure_pluton, peer=None, target=None, **options):
        bench = runner.BenchmarkRunner(runner.Options(**options), tmp_path)
        peer = peer and runner.Run(
            "peer", peer, 1, "Peer", {"batch": 1}, [{"batch": 2}, {"batch": 4}]
        )
        target = target and runner.Target(*target)
        item = runner.Item(
            "it", "", "CLI", "", runner.Run("ours", measure_pluton, 1), peer, "rows", target
        )
        return dict(
            zip(
                table.COLUMNS,
                table.format_cells(item, {"it": bench.measure_item(item)}),
                strict=True,
            )
        )

    return measure_item


def build_mock_measure(seconds, work=100, peak_gib=1.0):
    return lambda trial, **_: {"seconds": seconds, "work": work, "peak_gib": peak_gib}


def run_suite(*arguments):
    command = [sys.executable, "-m", "benchmarks.cpu.suite", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("target", "ratio", "result"),
    [
        (("speed", 2.5), "2.50", "met"),
        (("speed", 2.6), "2.50", "**short**"),
        (("memory", 0.8), "0.75", "met"),
        (("memory", 2 / 3), "0.75", "**short**"),
        (("seconds", 0.03), "2.50", "met"),
        (("seconds", 0.01), "2.50", "**short**"),
    ],
)
def test_ratio_is_normalized_by_work_and_compared_with_target(measure_cells, target, ratio, result):
    cells = measure_cells(build_mock_measure(2, 100, 3.0), build_mock_measure(10, 200, 4.0), target)
    assert (cells["Ratio"][:-1], cells["Result"]) == (ratio, result)


def test_peer_failure_keeps_pluton_result_and_fails_item(measure_cells):
    cells = measure_cells(
        build_mock_measure(2), lambda trial, batch: trial.run_command("false"), ("speed", 1)
    )
    actual = [cells[column] for column in ("Pluton", "Baseline result", "Ratio", "Result")]
    assert actual == ["50.0 rows/s", "failed", "", "**failed**"]


def test_sweep_reports_fastest_peer_setting(measure_cells):
    cells = measure_cells(
        build_mock_measure(2),
        lambda trial, batch: build_mock_measure({1: 8, 2: 4, 4: 5}[batch])(trial),
        sweep=True,
    )
    assert (cells["Baseline"], cells["Baseline result"]) == ("Peer, batch 2", "25.0 rows/s")


def test_run_is_repeated_after_kernel_compilation(measure_cells, tmp_path, monkeypatch):
    monkeypatch.setenv("PLUTON_CACHE", str(tmp_path))

    def compile_once(trial):
        is_compiled = (kernel := tmp_path / "kernels/product").exists()
        kernel.mkdir(parents=True, exist_ok=True)
        return build_mock_measure(1 if is_compiled else 20)(trial)

    assert measure_cells(compile_once)["Pluton"] == "100 rows/s"


def test_peak_memory_includes_child_processes(tmp_path):
    script = "import os, time; pid = os.fork(); held = b'x' * 2**27; time.sleep(1.5)"
    command = [sys.executable, "-c", f"{script}; pid and os.wait()"]
    assert processes.run_command(command, tmp_path / "log")["peak_gib"] > 0.25


def test_hung_process_times_out(tmp_path):
    with pytest.raises(RuntimeError, match="timed out"):
        processes.run_command(["sleep", "600"], tmp_path / "log", timeout=0.1)


def test_item_names_are_unique_and_targeted_items_come_first():
    items = catalog.list_items()
    names, lacks_target = {item.name for item in items}, [not item.target for item in items]
    assert len(names) == len(items)
    assert lacks_target == sorted(lacks_target)
    assert {item.base_item_name for item in items} - {None} <= names
    assert not any(item.is_extra and item.target for item in items)


def test_benchmarks_page_has_table_markers():
    page = (ROOT / "docs/benchmarks.md").read_text()
    updated_page = table.replace_table(table.replace_table(page, "OLD"), "NEW")
    assert "NEW" in updated_page and "OLD" not in updated_page
    assert updated_page.startswith(page.partition(table.START_MARKER)[0])


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--only", "no-such-item"], "no item matches"),
        (["--write", __file__], "the page needs"),
        (["--llama-server", "no-such-program"], "is not a program"),
    ],
)
def test_invalid_arguments_are_rejected_before_running(arguments, expected_error):
    process = run_suite(*arguments)
    assert process.returncode == 2 and expected_error in process.stderr


@pytest.mark.slow
def test_results_of_separate_runs_are_merged_into_page(public_data, tmp_path):
    output_path, page = tmp_path / "results.json", tmp_path / "page.md"
    page.write_text(f"Before\n{table.START_MARKER}\n{table.END_MARKER}\nAfter\n")
    for name in ("score", "help"):
        process = run_suite("--tiny", "--only", f"^{name}$", "--out", output_path, "--write", page)
        assert process.returncode == 0, process.stderr
    score = json.loads(output_path.read_text())["score"]
    assert score["ours"]["work"] == score["peer"]["work"] == 4
    assert score["ours"]["peak_gib"] > 0 < score["peer"]["seconds"]
    lines = page.read_text().splitlines()
    titles = [line.split(" | ")[0] for line in lines if line.startswith("| ")][2:]
    assert titles == ["| `pluton --help`", "| `pluton score`, 450 GSM8K solutions"]
    assert (lines[0], lines[-1]) == ("Before", "After")
