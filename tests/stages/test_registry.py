"""A kind of stage that is only a class and a registry entry works with every command."""

import json
from typing import ClassVar, Literal

import msgspec
import pytest
import torch
from safetensors.torch import load_file

import pluton
from pluton.core.errors import UserError
from pluton.core.hub import ModelSource
from pluton.core.samples import Sample
from pluton.core.settings import DataFiles
from pluton.export.lineage import get_lineage
from pluton.recipe.loader import load_recipe
from pluton.reporting.lineage import list_scored_models
from pluton.reporting.records import StoredRun
from pluton.reporting.stages import StageReport
from pluton.stages.base import ModelStage, OutputType
from pluton.stages.preflight.workload import Workload
from pluton.stages.registry import STAGES
from pluton.train.settings import TrainSettings
from tests.helpers.support import read_rows, write_rows


class ScaleStage(ModelStage, TrainSettings):
    """Multiplies the weights by the `factor` in the first row of `data`."""

    kind: Literal["scale"] = "scale"
    data: DataFiles

    def estimate_workload(self, context, inputs):
        return Workload(
            steps=3,
            tokens=12,
            samples=[Sample([1] * 4, [0, 1, 1, 1])],
            batch_scale=1,
            max_sample_tokens=4,
        )

    def prepare(self, inputs, seed):
        if not (factor := read_rows(self.data[0])[0]["factor"]):
            raise UserError("`factor` is 0.")

        def write_model(device, directory):
            weights = inputs.model.get_weight_reader()
            inputs.model.save_weights(lambda name: weights(name) * factor, directory / "model")

        return write_model


class ProbeStage(ScaleStage):
    kind: Literal["probe"] = "probe"
    output_type: ClassVar[OutputType] = "reward_model"


@pytest.fixture
def recipe_path(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(STAGES, "scale", ScaleStage)
    monkeypatch.setitem(STAGES, "probe", ProbeStage)
    write_rows(tmp_path / "double.jsonl", [{"factor": 2}])
    write_rows(tmp_path / "zero.jsonl", [{"factor": 0}])
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": "1 + 1?", "answer": 2}])
    kinds = {"first": "scale", "side": "probe", "second": "scale"}
    recipe = {
        "model": str(tiny),
        "device": "cpu",
        "evals": [{"env": "math", "data": "tasks.jsonl", "max_new_tokens": 1}],
        "stages": [{"name": n, "kind": kind, "data": "double.jsonl"} for n, kind in kinds.items()],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    return tmp_path / "recipe.yaml"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.first.from=second", "`first` starts from `second`, which is not an earlier"),
        ("stages.second.from=side", "`second` needs a language model, and `side` outputs none"),
        ("stages.second.data='@first'", "reads `@first`, which is not an earlier `curate`"),
    ],
)
def test_dependencies_are_checked(recipe_path, override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe_path, [override])


def test_plan_has_estimates_and_preflight_problems(recipe_path, tmp_path):
    overrides = [f"stages.side.data={tmp_path / 'zero.jsonl'}", "stages.second.data=missing.jsonl"]
    plan = pluton.plan(recipe_path, tmp_path / "out", overrides, gpus="H100")
    first = plan.stages[0]
    assert (first.kind, first.steps, first.tokens) == ("scale", 3, 12)
    assert first.memory and first.disk and first.seconds
    assert len(plan.problems) == 2
    assert plan.problems[0] == "the stage `side`: `factor` is 0."
    assert "missing.jsonl: no such file" in plan.problems[1]


def test_run_writes_the_model_the_report_and_the_lineage(recipe_path, tiny, tmp_path):
    result = pluton.run(recipe_path, tmp_path / "out")
    initial, final = (load_file(path / "model.safetensors") for path in (tiny, result.model))
    torch.testing.assert_close(final["model.norm.weight"], 4 * initial["model.norm.weight"])
    assert [score.stage for score in result.scores] == ["_start", "first", "second"]
    assert get_lineage(ModelSource(result.model)).stages == [
        {"name": "first", "kind": "scale"},
        {"name": "second", "kind": "scale"},
    ]
    html = result.report.read_text()
    assert '<span class="dim">scale' in html
    assert '<span class="dim">probe' in html
    run = msgspec.json.decode((tmp_path / "out/run.json").read_bytes(), type=StoredRun)
    models, _ = list_scored_models([StageReport(entry, "done") for entry in run.recipe.stages])
    assert {m.label: m.baseline_label for m in models[1:]} == {"first": "_start", "second": "first"}
