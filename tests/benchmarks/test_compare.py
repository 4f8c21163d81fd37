import shutil
from pathlib import Path

import pytest

from benchmarks.cpu import compare

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_sides_alternate_and_import_separate_source_trees(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")  # so that the value that Comparison sets is restored
    # A run is repeated if the kernel cache changes, which a concurrent test can cause.
    monkeypatch.setattr("benchmarks.cpu.runner._list_compiled_kernels", set)
    sources = {"baseline": shutil.copytree(ROOT / "src", tmp_path / "src"), "current": ROOT / "src"}
    directories = []

    def measure(trial):
        directories.append(Path(trial.call(compare.get_package_directory)["directory"]).parent)
        return {"work": 100, "seconds": 1 if directories[-1] == sources["baseline"] else 2}

    item = compare.Item("item", "", "Python", "", compare.Run("run", measure, 1), unit="rows")
    for _ in range(2):  # the second comparison resumes from the file
        comparison = compare.Comparison([item], sources, compare.Options(), tmp_path / "out.jsonl")
        comparison.measure_round(float("inf"))
    comparison.validate_sides()
    assert directories == [sources[side] for side in (*compare.SIDES, *compare.SIDES[::-1])]
    expected = "| item | 100 rows/s | 50 rows/s | 0.500 **regression** | 2 / 2 |"
    assert compare.format_row(item, comparison.records) == expected


def test_import_from_another_directory_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="imported pluton from"):
        compare.validate_imports(tmp_path / "src", tmp_path)


def test_baseline_with_another_module_layout_is_rejected(tmp_path, monkeypatch, capsys):
    (tmp_path / "src/pluton").mkdir(parents=True)
    (tmp_path / "src/pluton/__init__.py").touch()
    monkeypatch.setattr("sys.argv", ["compare", str(tmp_path)])
    with pytest.raises(SystemExit):
        compare.main()
    assert "module layout" in capsys.readouterr().err
    assert (ROOT / "src" / compare.LAYOUT_MARKER).exists()
