import asyncio
import json
import re
import subprocess
from collections import Counter

import pytest

import pluton
from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.envs.ruler.env import RulerSettings
from pluton.envs.task_set import TaskSet
from pluton.model.handle import ModelHandle
from pluton.stages.rl import RlStage
from tests.helpers.project import PLUTON
from tests.helpers.support import write_rows


@pytest.fixture
def corpus_path(tmp_path):
    essays = [{"text": " ".join(f"Essay line {n} goes here." for n in range(50))}]
    squad = [
        {
            "question": f"Who is {n}?",
            "context": f"Number {n} is Name{n}.",
            "answers": {"text": [f"Name{n}"]},
        }
        for n in range(30)
    ]
    hotpot = [
        {
            "question": f"Who is {n}?",
            "answer": f"Name{n}",
            "context": [[f"T{n}", [f"Number {n}", f" is Name{n}."]], [f"U{n}", ["Other."]]],
            "supporting_facts": [[f"T{n}", 0]],
        }
        for n in range(30)
    ]
    return write_rows(tmp_path / "material.jsonl", essays + squad + hotpot)


def solve_task(task, prompt):
    """Solves the task from the prompt text alone."""
    text, question = prompt.rsplit("Question: ", 1)
    if task.startswith("niah"):
        keys = re.search(r" for (.*)\?", question)[1].split(", ")
        return [value for key in keys for value in re.findall(rf" for {key} is (\S+)\.", text)]
    if task == "vt":
        variables = [re.search(r"\d+", question)[0]]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
            variables += [name] if source in variables else []
        return variables[1:]
    if task.startswith("qa"):
        return re.findall(rf"Number {re.search('[0-9]+', question)[0]} is (\w+)", text)[:1]
    words = Counter(re.findall(r"[a-z-]+", text.split("\n\n")[1])).most_common()
    count = 10 if task == "cwe" else 3
    assert words[count - 1][1] > words[count][1]
    return [word for word, _ in words[:count]]


@pytest.mark.slow
@pytest.mark.parametrize("length", [4096, 70_000])
def test_all_13_tasks_fill_length_and_are_solvable(smol, corpus_path, length):
    chat = ModelHandle.open(smol).chat
    tasks = TaskSet.load(RulerSettings(data=corpus_path, length=length, samples=1), chat=chat)
    assert len({row.values["task"] for row in tasks.rows}) == 13
    for row in (row.values for row in tasks.rows):
        assert (
            0.97 * length - 128
            < len(chat.encode_prompt(tasks.environment.build_prompt(row)))
            <= length - 30
        )
        answers = solve_task(row["task"], row["prompt"])
        assert sorted(answers) == sorted(row["references"])
        for reply, reward in (
            (", ".join(answers).upper(), 1),
            ("I do not know.", 0),
            (row["prompt"][200:][::-1], 0),
        ):
            grade = asyncio.run(tasks.environment.grade(row, Message("assistant", reply)))
            assert grade.reward == reward


def test_reward_is_reference_recall_or_any_match_for_qa(tmp_path):
    rows = [
        {"task": task, "prompt": "?", "references": ["12", "Ann"], "response": response}
        for task, response in (("cwe", "ann and 123"), ("qa_1", "It is Ann."), ("qa_1", "Anna"))
    ]
    scored = pluton.score(path := write_rows(tmp_path / "a.jsonl", rows), "ruler")
    assert [row["reward"] for row in scored] == [0.5, 1, 0], path


def test_hotpotqa_and_books_load_unmodified(public_data, smol, capsys):
    data = [public_data / "multihop", public_data / "pretrain/books.jsonl.gz"]
    tasks = TaskSet.load(RulerSettings(data=data, samples=3), chat=ModelHandle.open(smol).chat)
    assert len({row.values["prompt"] for row in tasks.rows}) == 36
    assert "excludes qa_1" in capsys.readouterr().err


def test_rl_and_evaluation_splits_are_disjoint(tiny, corpus_path):
    env_options = {
        "env": "ruler",
        "length": 1024,
        "tasks": ["vt", "qa_1"],
        "samples": 15,
        "data": corpus_path,
    }
    stage = RlStage(name="rl", steps=1, envs=[env_options], validation=env_options)
    chat = ModelHandle.open(tiny).chat
    split_rows = [TaskSet.load(env, chat=chat).rows for env in (stage.envs[0], stage.validation)]
    assert len({row.values["references"][0] for rows in split_rows for row in rows}) == 60


@pytest.mark.slow
def test_eval_command_scores_each_task_with_plain_prompts(tiny):
    options = ["--length", "1K", "--tasks", "vt,fwe", "--samples", "2", "--max-new-tokens", "3"]
    command = [*PLUTON, "eval", tiny, "--env", "ruler", *options, "--plain", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (result["count"], result["groups"]) == (4, {"vt": 0, "fwe": 0})
    chat = ModelHandle.open(tiny).get_chat_renderer(is_plain=True)
    turns = [Message(role, role) for role in ("user", "assistant", "user")]
    assert (
        chat.tokenizer.decode(chat.encode_prompt(Conversation(tuple(turns))))
        == "user assistant\n\nuser"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tasks": "qa_2"}, "as in HotpotQA"),
        ({"length": 300}, "tokens greater"),
        ({"tasks": "x"}, "RULER"),
    ],
)
def test_invalid_generation_options_are_rejected(tiny, options, cause):
    with pytest.raises(UserError, match=cause):
        pluton.evaluate(tiny, "ruler", **options)
