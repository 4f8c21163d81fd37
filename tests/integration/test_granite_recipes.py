"""Runs every stage of the six Granite recipes, shrunk to a one-layer model by overrides alone.

This checks that the stages are compatible, not what the model learns. The export formats need the
`export` extra and llama.cpp.
"""

import json

import pytest

import pluton
from pluton.recipe.builtin import FAMILIES, SIZES
from tests.helpers.sandbox import sandbox  # noqa: F401
from tests.helpers.shrunk_recipes import build_shrink_overrides, run_mock_judge

pytestmark = pytest.mark.manual


@pytest.mark.parametrize("name", [f"{family}-{size}" for family in FAMILIES for size in SIZES])
def test_shrunk_recipe_completes_every_stage(tmp_path, name):
    data_directory, run_directory = tmp_path / "data", tmp_path / "run"
    data_directory.mkdir()
    with run_mock_judge() as judge:
        pluton.run(name, run_directory, build_shrink_overrides(name, data_directory, judge))
    record = json.loads((run_directory / "run.json").read_text())
    states = [stage["state"] for stage in record["stages"].values()]
    assert states == ["done"] * len(record["recipe"]["stages"])
    assert any((run_directory / "ship/exports").iterdir())
