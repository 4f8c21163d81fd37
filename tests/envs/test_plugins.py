import json
import pickle
import subprocess
import sys

import pytest

import pluton
from pluton.envs import registry
from pluton.evals.settings import EVALS
from pluton.recipe.schema import generate_schema_text

PLUGIN_SOURCE = """
from pluton.envs import Environment, EnvSettings, Grade

class LengthSettings(EnvSettings):
    env: str = "length"
    min_length: int = 1

    def open(self):
        return LengthEnvironment(self)

class LengthEnvironment(Environment):
    async def grade(self, task, reply):
        return Grade(float(len(reply.content) >= self.settings.min_length), "measured")
"""


def clear_registry_caches():
    registry._find_entry_points.cache_clear()
    registry._load_settings_class.cache_clear()


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    def install(entry_point, package="length_plugin"):
        metadata_directory = tmp_path / f"{package}-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(
            f"[pluton.environments]\n{entry_point}"
        )
        monkeypatch.syspath_prepend(tmp_path)
        clear_registry_caches()

    (tmp_path / "length_plugin.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Greet me.", "response": "Hello"}\n')
    monkeypatch.chdir(tmp_path)
    yield install
    clear_registry_caches()


def test_plugin_works_in_score_evaluate_and_schema(install_package, tiny):
    install_package("length = length_plugin:LengthSettings")
    [row] = pluton.score("rows.jsonl", "length", min_length=6)
    assert (row["reward"], row["reward_reason"]) == (0, "measured")
    assert pluton.evaluate(tiny, "length", "rows.jsonl", min_length=0, max_new_tokens=2).score == 1
    assert '"min_length"' in generate_schema_text.__wrapped__()  # bypasses its cache
    with pytest.raises(pluton.UserError, match="`length`"):
        pluton.score("rows.jsonl", "lenght")


def test_plugin_works_in_a_recipe(install_package, tiny, tmp_path):
    install_package("length = length_plugin:LengthSettings")
    (tmp_path / "eval.jsonl").write_text('{"prompt": "Name a color."}\n')
    stage = {"name": "rl", "kind": "rl", "steps": 1, "prompts_per_step": 1, "max_new_tokens": 2}
    recipe = {
        "model": str(tiny),
        "stages": [stage | {"envs": [{"env": "length", "data": "rows.jsonl", "min_length": 2}]}],
        "evals": [{"env": "length", "data": "eval.jsonl", "min_length": 0, "max_new_tokens": 2}],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert [entry.score.score for entry in pluton.run("recipe.yaml", "out").scores] == [1, 1]


def test_plugin_settings_unpickle_in_another_process(install_package):
    install_package("length = length_plugin:LengthSettings")
    settings = EVALS["length"](data="rows.jsonl", min_length=7)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).open().settings.min_length)"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(settings))
    assert output == b"7\n"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing_module:Settings", "cannot be imported.*missing_module"),
        ("length_plugin:LengthEnvironment", "must be a subclass of"),
        ("length_plugin:LengthSettings", 'env: str = "broken"'),
    ],
)
def test_invalid_entry_point_is_rejected(install_package, target, message):
    install_package(f"broken = {target}")
    with pytest.raises(pluton.UserError, match=message):
        pluton.score("rows.jsonl", "broken")


def test_name_defined_by_two_packages_is_rejected(install_package):
    install_package("length = length_plugin:LengthSettings")
    install_package("length = other_plugin:Settings", package="other_plugin")
    with pytest.raises(pluton.UserError, match="several packages"):
        pluton.score("rows.jsonl", "length")


def test_builtin_name_does_not_scan_entry_points(install_package):
    install_package("math = length_plugin:LengthSettings")
    assert EVALS["math"].__name__ == "MathSettings"
    assert registry._find_entry_points.cache_info().misses == 0
