import asyncio
import json
import re
import sys
from contextlib import closing

import pytest

import pluton
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.io.rows import read_rows
from pluton.envs.registry import ENVS
from pluton.recipe.builtin import format_json_lines, nano_chats
from pluton.recipe.builtin import nano_agent_tasks as agent
from pluton.recipe.builtin.nano_problems import CALCULATION, INSTRUCTION, RANKING
from tests.helpers.sandbox import sandbox  # noqa: F401

PHASES = ["general", "math-and-code", "annealing", "refinement", "long", "longer"]
SANDBOXED = ["code", "swe", "terminal", "search"]
EVALS = [
    "plain-text",
    "thinking-on",
    "thinking-low",
    "thinking-off",
    "tools",
    "instructions",
    "liked",
]
# Patterns that extract each problem type's subject from any language, reasoning or tool call.
SUBJECTS = {
    "ranking": r"(\d\d)(?:,| <) (\d\d) (?:or|oder|ou|<) (\d\d)",
    "instructions": r"(\d\d), (\d\d) or (\d\d)\? \w",
    "tools": r"(\d\d) (?:plus|times) (\d\d)",
    "chat": r"I am (\w+) from (\w+)",
    "swe": r"([A-Z][a-z]+) (?:is|=) (\d\d)",
}


@pytest.fixture(scope="module")
def nano_directory(tmp_path_factory):
    """A directory with the files of both `nano` and `nano-agent`."""
    return pluton.init("nano-agent", tmp_path_factory.mktemp("nano")).parent


def read_values(path):
    return [row.values for row in read_rows([path])]


def extract_subjects(pattern, text):
    return {frozenset(match) for match in re.findall(pattern, text)}


def test_curation_drops_each_defect_and_held_out_problems_do_not_leak(nano_directory, tmp_path):
    untrained = [f"stages.{name}=null" for name in PHASES]
    clean = pluton.run(nano_directory / "nano.yaml", tmp_path, untrained, "clean").curated["clean"]
    dropped = json.loads((clean / "summary.json").read_text())["dropped"]
    assert dropped.pop("duplicate") >= 20
    defects = "broken eval_overlap unknown_tool bad_arguments empty template_tokens repetition"
    assert dropped == dict.fromkeys(defects.split(), 20)

    raw = nano_directory / "train/raw_chats.jsonl"
    files = {*nano_directory.glob("text/*.jsonl"), *nano_directory.glob("train/*.jsonl")} - {raw}
    trained = json.dumps(read_values(clean)) + "".join(path.read_text() for path in files)
    for name, pattern in SUBJECTS.items():
        test = nano_directory / f"test/{name}.jsonl"
        held_out = extract_subjects(pattern, test.read_text())
        assert len(held_out) == len(read_values(test))
        seen = extract_subjects(SUBJECTS["ranking"] if name == "instructions" else pattern, trained)
        assert len(seen) > len(held_out) and not seen & held_out, name


def test_answers_match_questions(nano_directory):
    for row in read_values(nano_directory / "test/ranking.jsonl") + read_values(
        nano_directory / "train/ranking.jsonl"
    ):
        pick = max if "largest" in row["prompt"] else min
        assert row["answer"] == pick(map(int, re.findall(r"\d+", row["prompt"])))
    for row in read_values(nano_directory / "test/tools.jsonl"):
        a, word, b = row["prompt"].strip("?").split()[2:]
        name = {"plus": "add", "times": "multiply"}[word]
        assert row["calls"] == [{"name": name, "arguments": {"a": int(a), "b": int(b)}}]


@pytest.mark.parametrize(
    ("env", "kind", "is_flawed_reply_correct"),
    [
        ("math", RANKING, lambda prompt: "largest" in prompt),
        ("instructions", INSTRUCTION, lambda prompt: False),
        ("tools", CALCULATION, lambda prompt: True),
    ],
)
def test_correct_replies_score_1_and_flawed_replies_0(tmp_path, env, kind, is_flawed_reply_correct):
    scored, expected = [], []
    for problem in kind.build_held_out_problems():
        for reply in (problem.correct, problem.flawed):
            turn = nano_chats.build_nano_chat(problem, reply, "on")["messages"][-1]
            scored.append(problem.task | {"response": turn})
        expected += [1, is_flawed_reply_correct(problem.task["prompt"])]
    (tmp_path / "replies.jsonl").write_text(format_json_lines(scored))
    assert [row["reward"] for row in pluton.score(tmp_path / "replies.jsonl", env)] == expected


@pytest.mark.parametrize("env", SANDBOXED)
def test_demonstration_matches_environment_transcript(nano_directory, env):
    test = nano_directory / "test"
    options = {
        "code": {"data": test / "code.jsonl"},
        "swe": {"data": test / "swe.jsonl", "python": sys.prefix},
        "terminal": {"data": test / "terminal"},
        "search": {
            "data": test / "search.jsonl",
            "corpus": test / "corpus.jsonl",
            "instruction": "",
        },
    }[env]
    name, years = read_values(test / "swe.jsonl")[0]["instance_id"].split("-")
    demonstration = getattr(agent, f"build_{env}_demonstration")((name, int(years)))

    async def replay_episode(environment, task, is_flawed):
        expected_chat = parse_chat_row(demonstration.build_chat(is_flawed), {})
        episode = environment.episode(task)
        try:
            chat = await episode.start()
            for reply in (
                message for message in expected_chat.messages if message.role == "assistant"
            ):
                step_result = await episode.step(reply)
                chat = chat.with_messages(reply, *step_result.messages)
        finally:
            await episode.close()
        assert [m.content for m in chat.messages] == [m.content for m in expected_chat.messages]
        assert json.dumps(chat.tools) == json.dumps(expected_chat.tools)
        return step_result.reward

    async def replay_both(environment):
        task = next(row.values for row in environment.iter_rows(None) if name in str(row.values))
        return [await replay_episode(environment, task, is_flawed) for is_flawed in (False, True)]

    with closing(ENVS[env](env=env, **options).open()) as environment:
        assert asyncio.run(replay_both(environment)) == [1, 0]


def build_shrink_overrides(rl_stages, evals):
    short = ["steps=1", "prompts_per_step=1", "group_size=2", "max_new_tokens=2"]
    return [
        "precision=fp32",
        "model={hidden_size: 32, layers: 1, heads: 2, context: 128}",
        *(f"stages.{name}.{s}" for name in PHASES for s in ("tokens=1K", "validation_tokens=128")),
        *(f"stages.{name}.{s}" for name in rl_stages for s in short),
        *(f"evals.{name}.{s}" for name in evals for s in ("limit=1", "max_new_tokens=2")),
        *(f"stages.{name}.{s}" for name in PHASES for s in ("length=128", "batch_size=8")),
        "stages.long.merge=0.5",
        "stages.clean.data=few/raw_chats.jsonl",
        "stages.clean.workers=1",
        "stages.sft.epochs=1",
        "stages.reward.epochs=0.05",
        "stages.ship.check_tokens=32",
    ]


@pytest.mark.slow
def test_scaled_down_recipes_run_and_share_pretraining(nano_directory, tmp_path):
    (nano_directory / "few").mkdir()
    for name in ("raw_chats.jsonl", "agent_chats.jsonl"):
        lines = (nano_directory / "train" / name).read_text().splitlines(keepends=True)
        (nano_directory / "few" / name).write_text("".join(lines[::300]))
    rl_stages = ["rlvr", "booster", "rlhf"]
    nano = pluton.run(
        nano_directory / "nano.yaml", tmp_path, build_shrink_overrides(rl_stages, EVALS)
    )
    assert {score.name for score in nano.scores if score.stage == "rlhf"} == set(EVALS)
    assert list((tmp_path / "ship/exports").glob("gguf-F16/*.gguf"))
    trained = (tmp_path / "longer/metrics.jsonl").read_text()

    overrides = build_shrink_overrides(rl_stages + SANDBOXED, EVALS + SANDBOXED)
    overrides += [f"evals.swe.python={sys.prefix}", f"stages.swe.envs.python={sys.prefix}"]
    overrides += ["stages.agent-sft.data=few/agent_chats.jsonl", "stages.agent-sft.epochs=1"]
    agent_result = pluton.run(nano_directory / "nano-agent.yaml", tmp_path, overrides)
    assert (tmp_path / "longer/metrics.jsonl").read_text() == trained
    assert {score.name for score in agent_result.scores if score.stage == "rlhf"} == {
        *EVALS,
        *SANDBOXED,
    }
    for stage in SANDBOXED:
        [metrics] = read_values(tmp_path / stage / "metrics.jsonl")
        assert (metrics["reward"], metrics["unscored"]) == (0, 0)
