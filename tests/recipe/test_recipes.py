"""Tests `extends`, slots and `--set`."""

from pathlib import Path

import pytest

import pluton
from pluton.core.errors import UserError
from pluton.recipe.loader import load_recipe
from pluton.recipe.lookup import open_recipe
from pluton.stages.fingerprints import compute_settings_fingerprint

PARENT = """\
model: weights
chat_template: chat.jinja
seed: 3
sources: {web: web.txt, code: {data: code.txt, held_out: 0.1}}
evals:
  - {env: math, data: test.jsonl, limit: 5}
  - {name: quiz, env: choice, data: quiz.jsonl}
stages:
  - {name: text, kind: pretrain, tokens: 1K, mix: {web: 1, code: 2}}
  - {name: sft, kind: sft, data: [a.jsonl, b.jsonl], lr: 3e-4, lora: {rank: 4, alpha: 8}}
  - name: rl
    kind: rl
    envs: [{env: python, data: tasks.jsonl, reward: "rewards.py:score"}, {env: terminal}]
    steps: 5
    gate: {math: {max_drop: 0.1}, quiz: {max_drop: 0.2}}
"""
WITH_SLOTS = """\
model: owner/model
slots:
  chats: your chats
  more: {takes: more chats, optional: true}
  code: {takes: some code, optional: true}
  proofs: {takes: a prover, optional: true}
  test: {takes: a test set, optional: true}
  rate: {takes: a rate, default: 1e-4}
  unused: nothing
sources: {web: web.txt, code: {data: $code, group_by: repo}}
evals: [{env: math, data: $test}]
stages:
  - {name: both, kind: pretrain, tokens: 1K, mix: {web: 1, code: 1}}
  - {name: only-code, kind: pretrain, tokens: 1K, mix: {code: 1}}
  - {name: clean, kind: curate, data: [$chats, {name: more, data: $more}]}
  - name: sft
    kind: sft
    data: [{data: "@clean", source: "*.jsonl"}, {data: "@clean", source: more}]
    lr: $rate
    gate: {math: {max_drop: 0.1}}
  - {name: rl, kind: rl, envs: [$proofs], steps: 1}
"""


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def index_stages(recipe):
    return {stage.name: stage for stage in recipe.stages}


@pytest.fixture
def parent(tmp_path):
    (tmp_path / "old/weights").mkdir(parents=True)
    write_file(tmp_path / "old/chat.jinja", "")
    return write_file(tmp_path / "old/parent.yaml", PARENT)


@pytest.fixture
def load_child(parent, tmp_path):
    def load_with_overrides(text, *overrides):
        path = write_file(tmp_path / "child.yaml", f"extends: old/parent.yaml\n{text}")
        return load_recipe(path, overrides)

    return load_with_overrides


def test_extended_recipe_equals_flattened_recipe(load_child, parent):
    merged = load_child("""\
seed: null
sources: {code: {held_out: 0.2}}
evals:
  - {env: math, limit: 7}
  - {name: quiz, remove: true}
stages:
  - {name: text, mix: {code: 1}}
  - {name: sft, lr: null, lora: {rank: 2}, after: rl}
  - {name: last, kind: export, formats: bf16}
  - {name: first, kind: pretrain, tokens: 2K, mix: {web: 1}, before: text}
""")
    parent_directory = parent.parent
    flattened = f"""\
model: {parent_directory}/weights
chat_template: {parent_directory}/chat.jinja
sources: {{web: web.txt, code: {{data: code.txt, held_out: 0.2}}}}
evals: [{{env: math, data: test.jsonl, limit: 7}}]
stages:
  - {{name: first, kind: pretrain, tokens: 2K, mix: {{web: 1}}}}
  - {{name: text, kind: pretrain, tokens: 1K, mix: {{code: 1}}}}
  - name: rl
    kind: rl
    envs: [{{env: python, data: tasks.jsonl, reward: "rewards.py:score"}}, {{env: terminal}}]
    steps: 5
    gate: {{math: {{max_drop: 0.1}}}}
  - {{name: sft, kind: sft, data: [a.jsonl, b.jsonl], lora: {{rank: 2, alpha: 8}}}}
  - {{name: last, kind: export, formats: bf16}}
"""
    assert merged == load_recipe(write_file(parent_directory / "whole.yaml", flattened))


def test_paths_are_relative_to_defining_file(load_child, parent, tmp_path):
    recipe = load_child("stages: [{name: sft, validation: a.jsonl}]", "stages.sft.data.1=a.jsonl")
    sft = index_stages(recipe)["sft"]
    assert sft.data == [parent.parent / "a.jsonl", tmp_path / "a.jsonl"]
    assert sft.validation == [tmp_path / "a.jsonl"]
    assert index_stages(recipe)["rl"].envs[0].reward.file == parent.parent / "rewards.py"


def test_extending_changes_no_fingerprint(load_child, parent):
    for name in ("a", "b"):
        write_file(parent.with_name(f"{name}.jsonl"), name)
    fingerprints = [
        compute_settings_fingerprint(r.stages[1]) for r in (load_child(""), load_recipe(parent))
    ]
    assert fingerprints[0] == fingerprints[1]


def test_stage_with_different_kind_inherits_nothing(load_child):
    stage = load_child("stages: [{name: sft, kind: reward_model, data: pairs.jsonl}]").stages[1]
    assert (stage.kind, stage.lr) == ("reward_model", 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages:\n  - {name: sft, lr: 5}", r"child.yaml, line 3: stages.sft.lr: should be less"),
        ("stages:\n  - {name: rl, envs: {env: mth}}", "child.yaml, line 3: .*Did you mean `math`"),
        ("stages:\n  - {name: text, data: x.txt}", r"parent.yaml, line 9: stages.text.mix: give"),
        ("stages:\n  - {name: stf, lr: 1e-5}", "line 3: .*no `stf`. Did you mean `sft`.*`kind`"),
        ("stages:\n  - {name: gone, remove: true}", "child.yaml, line 3: .*has no `gone`"),
        ("stages:\n  - {name: rl, before: nothing}", "line 3: .*has no `nothing`"),
        ("stages:\n  - {name: rl, before: sft, after: text}", "only one of"),
        ("stages:\n  - {name: rl}\n  - {name: rl}", "line 4: .*two entries have the `name`"),
        ("stages:\n  - {lr: 1e-5}", "child.yaml, line 3: stages.3.kind: is required"),
        ("stages:\n  - name: sft\n    gate: {qiz: {max_drop: 0.1}}", "line 4: .*mean `quiz`"),
    ],
)
def test_error_names_defining_file_and_line(load_child, text, message):
    with pytest.raises(UserError, match=message):
        load_child(text)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("a.yaml", r"a.yaml, line 1: extends: circular inheritance"),
        ("b.yaml", r"b.yaml, line 1: extends: .*a.yaml extends .*b.yaml extends .*a.yaml"),
        ("gone.yaml", "there is no file"),
        ("dem", "Did you mean `demo`"),
        ("granite-4.2", "Choose from: `granite-4.2-3b`"),
        ("[b.yaml]", "one built-in recipe or one file"),
    ],
)
def test_invalid_extends_is_rejected(tmp_path, target, message):
    write_file(tmp_path / "b.yaml", "extends: ./a.yaml")
    with pytest.raises(UserError, match=message):
        load_recipe(write_file(tmp_path / "a.yaml", f"extends: {target}"))


def test_builtin_override_paths_prefer_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    changes = ["model=weights", "stages.sft.data=mine.jsonl", "stages.sft.validation=chats.jsonl"]
    with open_recipe("demo", changes) as (recipe, recipe_directory):
        assert (recipe.model, recipe.stages[0].data) == (
            f"{tmp_path}/weights",
            [Path("mine.jsonl")],
        )
        assert recipe.stages[0].validation == [recipe_directory / "chats.jsonl"]
    extended = load_recipe(write_file(tmp_path / "own.yaml", "extends: demo"))
    assert extended.evals[0].data[0].read_text().count("\n") == 200
    with pytest.raises(UserError, match=r"the built-in demo.yaml, line \d+: stages.rl.steps"):
        load_recipe(tmp_path / "own.yaml", ["stages.rl.steps=null"])


def test_model_directory_may_have_stage_or_template_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("granite", "sft"):
        (tmp_path / name).mkdir()
        with open_recipe("demo", [f"model={name}", "chat_template=granite"]) as (recipe, _):
            assert (recipe.model, recipe.chat_template) == (str(tmp_path / name), "granite")


def test_pattern_removal_creates_no_keys(parent):
    stages = index_stages(load_recipe(parent, ["stages.*.lora.alpha=null", "evals=[]"]))
    assert (stages["sft"].lora.rank, stages["rl"].lora, stages["rl"].gate) == (4, None, {})


def test_pattern_sets_key_on_every_entry_that_accepts_it(parent):
    changes = ["stages.*.steps=2", "stages.*.envs.*.max_turns=3", "stages.kind:sft.lora.rank=1"]
    changes += ["stages.*.lr=null", "evals.env:choice=null", "stages.t*=null"]
    stages = index_stages(load_recipe(parent, changes))
    assert list(stages) == ["sft", "rl"]
    assert (stages["sft"].steps, stages["sft"].lr, stages["sft"].lora.rank) == (2, 1e-4, 1)
    assert (stages["rl"].steps, stages["rl"].envs[1].max_turns) == (2, 3)
    assert list(stages["rl"].gate) == ["math"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("stages.*.stepz=2", "nothing in the recipe matches"),
        ("stages.kind:grpo.steps=2", "nothing in the recipe matches"),
        ("stages.*.steps=0", r"^--set stages.\*.steps=0: stages.sft.steps: should be greater"),
        ("evals.quiz.name=other", "line 15: stages.rl.gate.quiz: is not an eval"),
        ("stages.*.gate.quizz=null", "nothing in the recipe matches"),
        ("stages.sft.lr=", "stages.sft.lr: should be a valid number"),
        ("seed=&a [*a]", "not valid YAML"),
        ("fill.x=1", "no such slot"),
    ],
)
def test_invalid_override_is_rejected(parent, change, message):
    with pytest.raises(UserError, match=message):
        load_recipe(parent, [change])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("stages.nope.judge=http://me:hush@localhost/v1", "http://***@localhost/v1: nothing"),
        ("stages.sft.lr=http://me:hush/a@b@localhost:80", "not 'http://***@localhost:80'"),
        ("stages.sft.lr=http://hush@localhost", "not 'http://***@localhost'"),
        ("stages.sft.lr=http://localhost/v1?key=a/hush&b=1", "v1?***: stages.sft.lr"),
        ("stages.sft.lr=[http://me:hush@localhost, http://localhost:80/a@b", "localhost:80/a@b"),
        ("http://me:hush@localhost", "--set http://***@localhost: expected"),
        ("stages.sft.lr=hf://owner/name@main", "not 'hf://owner/name@main'"),
    ],
)
def test_error_redacts_url_secrets(parent, change, expected):
    with pytest.raises(UserError) as error:
        load_recipe(parent, [change])
    assert expected in str(error.value) and "hush" not in str(error.value)


@pytest.fixture
def slots_recipe(tmp_path):
    return write_file(tmp_path / "old/slotted.yaml", WITH_SLOTS)


def test_error_lists_all_unfilled_slots(slots_recipe):
    with pytest.raises(UserError) as error:
        load_recipe(slots_recipe, ["fill.more=off"])
    assert [line.split(None, 1) for line in str(error.value).splitlines()[1:7]] == [
        ["Required:"],
        ["chats", "your chats"],
        ["To", "fill, or to set to `off`:"],
        ["code", "some code"],
        ["proofs", "a prover"],
        ["test", "a test set"],
    ]


def test_slots_are_filled_from_a_file_and_by_set(slots_recipe, tmp_path):
    text = """\
extends: old/slotted.yaml
fill:
  chats: [a.jsonl, b.jsonl]
  proofs: {env: python, data: p.jsonl, reward: "lean.py:check"}
"""
    recipe = load_recipe(
        write_file(tmp_path / "own.yaml", text), ["fill.*=x.jsonl", "fill.proofs.weight=2"]
    )
    stages = index_stages(recipe)
    assert stages["clean"].data[:2] == [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    assert recipe.sources["code"].data == recipe.evals[0].data == [tmp_path / "x.jsonl"]
    [env] = stages["rl"].envs
    assert (env.reward.file, env.weight, stages["sft"].lr) == (tmp_path / "lean.py", 2, 1e-4)
    with pytest.raises(UserError, match=r"own.yaml, line 4: stages.rl.envs.0.rewrd: unknown"):
        load_recipe(
            write_file(tmp_path / "own.yaml", text.replace("reward", "rewrd")), ["fill.*=x"]
        )


def test_narrowest_fill_pattern_takes_precedence(slots_recipe):
    recipe = load_recipe(slots_recipe, ["fill.*=off", "fill.c*=x.jsonl"])
    assert list(recipe.sources) == ["web", "code"]


def test_false_boolean_slot_removes_no_stage(slots_recipe):
    common = ["fill.*=off", "fill.chats=a.jsonl", "stages.sft.low_effort=$low"]
    for default, fill in (("false", "null"), ("true", "false")):
        overrides = [f"slots.low={{takes: a switch, default: {default}}}", f"fill.low={fill}"]
        assert (
            index_stages(load_recipe(slots_recipe, common + overrides))["sft"].low_effort is False
        )


def test_disabled_slot_removes_its_dependents(slots_recipe):
    recipe = load_recipe(slots_recipe, ["fill.*=off", "fill.chats=a.jsonl"])
    stages = index_stages(recipe)
    assert list(stages) == ["both", "clean", "sft"]
    assert (stages["both"].mix, list(recipe.sources)) == ({"web": 1}, ["web"])
    assert [source.source for source in stages["sft"].data] == ["*.jsonl"]
    assert not recipe.evals and not stages["sft"].gate


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("fill.chats=off", "fill.chats: cannot be off. It takes your chats"),
        ("fill.chat=a", "no such slot. Did you mean `chats`"),
        ("stages.sft.lr=$rat", r"`\$rat` is not a slot. Did you mean `rate`"),
        ("fill.rate=fast", "^--set fill.rate=fast: stages.sft.lr: should be a valid number"),
        ("slots.more.optinal=true", "Did you mean `optional`"),
        ("fill=3", "fill: should be a valid dictionary"),
    ],
)
def test_invalid_slot_is_rejected(slots_recipe, change, message):
    with pytest.raises(UserError, match=message):
        load_recipe(slots_recipe, ["fill.*=off", "fill.chats=a.jsonl", change])


def test_init_writes_parent_recipes_and_overwrites_nothing(tmp_path):
    small = pluton.init("granite-4.2-3b", tmp_path)
    assert "\nfill:\n  web_text:  # " in small.read_text()
    base = tmp_path / "granite-base.yaml"
    pluton.init("granite-4.1-8b", tmp_path)  # it extends the same base
    base.write_text(base.read_text().replace("tokens: 10T", "tokens: 7T"))
    recipe = load_recipe(small, ["fill.*_env=off", "fill.*=x.jsonl"])
    assert index_stages(recipe)["general"].tokens == 7 * 10**12
    with pytest.raises(UserError, match=r"granite-base\.yaml already exists"):
        pluton.init("granite-4.2-8b", tmp_path)
    assert "7T" in base.read_text() and not (tmp_path / "granite-4.2-8b.yaml").exists()
