"""Runs and fingerprints that release 0.5.0 (c2f7bc8) wrote. The fixtures must never be regenerated.

`runs-0.5.0.tar.xz` has one project, its token cache, three runs that were killed in step 3 of 4 of
a stage, and the weights of an uninterrupted run.
"""

import gzip
import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
import torch
from pydantic_core import to_json
from safetensors.torch import load_file

import pluton
from pluton.core.files import get_cache_directory
from pluton.core.settings import Settings
from pluton.envs.registry import ENVS
from pluton.recipe.loader import STAGES, Recipe, load_recipe
from pluton.recipe.schema import generate_schema_text
from pluton.stages.fingerprints import compute_settings_fingerprint
from tests.helpers.support import load_pluton_model, read_rows, write_rows

FIXTURES = Path(__file__).parent / "fixtures"


def read_stage_fingerprints(run_directory):
    stages = json.loads((run_directory / "run.json").read_text())["stages"]
    return {name: stage["fingerprint"] for name, stage in stages.items()}


def test_fingerprints_of_every_stage_and_environment_are_unchanged():
    expected = json.loads((FIXTURES / "fingerprints/expected.json").read_text())
    stages = load_recipe(FIXTURES / "fingerprints/recipe.yaml").resolve_stages()
    assert {stage.name: compute_settings_fingerprint(stage) for stage in stages} == expected
    assert {stage.kind for stage in stages} == set(STAGES)
    assert set(ENVS) <= set(expected)


@pytest.mark.parametrize("stage", ["pretrain", "sft", "rl"])
def test_interrupted_run_resumes(tmp_path, monkeypatch, capsys, stage):
    shutil.unpack_archive(FIXTURES / "runs-0.5.0.tar.xz", tmp_path)
    cache = get_cache_directory()
    (tmp_path / "cache/kernels").symlink_to(cache / "kernels")
    monkeypatch.setenv("PLUTON_CACHE", str(tmp_path / "cache"))
    run_directory = tmp_path / f"stopped-in-{stage}"
    fingerprints = read_stage_fingerprints(run_directory)
    stored_metrics = read_rows(run_directory / stage / "metrics.jsonl")

    pluton.run(tmp_path / "recipe.yaml", run_directory)

    assert f"{stage}: resuming after step 2 of 4" in capsys.readouterr().err
    assert read_stage_fingerprints(run_directory) == fingerprints
    assert not (run_directory / "_set-aside").exists()
    metrics = read_rows(run_directory / stage / "metrics.jsonl")
    assert metrics[:2] == stored_metrics[:2]
    assert [row["step"] for row in metrics] == [1, 2, 3, 4]
    for name in ("pretrain", "sft"):
        weights = load_file(run_directory / name / "model/model.safetensors")
        expected = load_file(tmp_path / f"expected/{name}.safetensors")
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def test_math_stage_keeps_the_answer_format_that_it_began_with(tiny, tmp_path):
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": "1 + 1?", "answer": 2}])
    stage = {"name": "rl", "kind": "rl", "steps": 1, "group_size": 2, "max_new_tokens": 2}
    stage |= {"prompts_per_step": 1, "envs": [{"env": "math", "data": "tasks.jsonl"}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"model": str(tiny), "stages": [stage]}))

    def run_and_read_prompt(name, *overrides):
        pluton.run(tmp_path / "recipe.yaml", tmp_path / name, overrides)
        rollouts = read_rows(tmp_path / name / "rl/rollouts/step-000001.jsonl")
        return rollouts[0]["messages"][0]["content"]

    assert "boxed" in run_and_read_prompt("current")
    shutil.copytree(tmp_path / "current", tmp_path / "released")
    assert run_and_read_prompt("current", "stages.rl.envs.0.answer_format=any") == "1 + 1?"

    record = tmp_path / "released/run.json"
    record.write_text(record.read_text().replace('"release"', '"unused"'))
    shutil.rmtree(tmp_path / "released/rl")
    (tmp_path / "released/rl").mkdir()
    assert run_and_read_prompt("released") == "1 + 1?"


def list_schema_keys(node, definitions, path=""):
    """Yields the path of each key. A tag such as `kind` adds its value to the path."""
    if isinstance(node, list):
        for item in node:
            yield from list_schema_keys(item, definitions, path)
    elif isinstance(node, dict):
        if "$ref" in node:
            node = definitions[node["$ref"].rpartition("/")[2]]
        for tag in node.get("if", {}).get("properties", {}).values():
            path = f"{path}[{tag['const']}]"
        for key, value in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from list_schema_keys(value, definitions, f"{path}.{key}")
        for key in ("anyOf", "allOf", "then", "else", "items", "additionalProperties"):
            yield from list_schema_keys(node.get(key), definitions, path)


def list_defaults(annotation, path=""):
    """Yields `path = default` for each field of the settings classes in `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        for name, field in annotation.model_fields.items():
            if not isinstance(field.default, Settings):
                default = "required" if field.is_required() else to_json(field.default).decode()
                yield f"{path}.{name} = {default}"
            yield from list_defaults(field.rebuild_annotation(), f"{path}.{name}")
    for argument in get_args(annotation):
        yield from list_defaults(argument, path)
    validator = getattr(getattr(annotation, "func", None), "__self__", None)
    for tag, variant in getattr(validator, "kinds", {}).items():
        yield from list_defaults(variant, f"{path}[{tag}]")


def test_recipe_keys_and_defaults_are_unchanged():
    """Fingerprints omit default values, so a changed default needs a migration."""
    schema = json.loads(generate_schema_text())
    actual = {*list_schema_keys(schema, schema["definitions"]), *list_defaults(Recipe)}
    with gzip.open(FIXTURES / "recipe-keys-0.5.0.txt.gz", "rt") as file:
        expected = set(file.read().splitlines())
    changed_keys = {line.partition(" = ")[0] for line in expected - actual}
    assert changed_keys == {".stages[curate].languages"}  # CurateStage migrates it


def test_parameter_names_are_unchanged(tiny):
    """They are checkpoint keys, and they seed the initial weights."""
    names = {name for name, _ in load_pluton_model(tiny).named_parameters()}
    block_names = ["attention_gain", "qkv.q", "qkv.k", "qkv.v", "out.weight"]
    block_names += ["mlp_gain", "gate_up.gate", "gate_up.up", "down.weight"]
    expected = {f"blocks.{index}.{name}" for index in range(2) for name in block_names}
    assert names == expected | {"embedding", "final_gain"}
