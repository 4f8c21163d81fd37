"""Tests `strftime_now` in a chat template."""

import json
import pickle
import shutil
from datetime import date

import pytest

import pluton
from pluton.chat.files import pin_template_date
from pluton.chat.template import ChatTemplateRunner
from pluton.core.messages import Conversation, Message
from pluton.distributed.hardware import Hardware
from pluton.judge.builder import build_local_judge
from pluton.judge.rubric import build_quality_prompt
from pluton.model.handle import ModelHandle
from tests.helpers.support import CHATML, edit_json, write_rows

QUESTION = Conversation((Message("user", "?"),))


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    directory = shutil.copytree(tiny, tmp_path_factory.mktemp("dated") / "model")
    (directory / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    return directory


def test_resumed_run_keeps_template_date_and_inference_uses_today(model, tmp_path, monkeypatch):
    write_rows(tmp_path / "chats.jsonl", [{"prompt": "Say a.", "response": "a"}])
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": "Two?", "answer": 2}])
    stages = [{"name": name, "kind": "sft", "data": "chats.jsonl", "steps": 1} for name in "ab"]
    evals = [{"env": "math", "data": "tasks.jsonl", "max_new_tokens": 2}]
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps({"model": str(model), "evals": evals, "stages": stages}))
    first_day = date.today().isoformat()
    pluton.run(recipe, tmp_path / "out", until="a")
    assert json.loads((tmp_path / "out/run.json").read_text())["template_date"] >= first_day

    edit_json(tmp_path / "out/run.json", template_date="2020-02-29")
    render, dates = ChatTemplateRunner.render, set()

    def record_date(*args, **kwargs):
        dates.add((text := render(*args, **kwargs))[:10])
        return text

    monkeypatch.setattr(ChatTemplateRunner, "render", record_date)
    trained = pluton.run(recipe, tmp_path / "out").model
    assert dates == {"2020-02-29"}
    assert ModelHandle.open(trained).chat.template.render(QUESTION)[:10] >= first_day


def test_template_date_is_pickled_with_renderer(model):
    with pin_template_date(date(2020, 2, 29)):
        chat = ModelHandle.open(model).chat
    assert pickle.loads(pickle.dumps(chat)).template.render(QUESTION).startswith("2020-02-29")


def test_local_judge_prompt_is_date_independent(model):
    prompt, tokens = build_quality_prompt(QUESTION.with_messages(Message("assistant", "!"))), []
    for day in (date(2020, 2, 29), None):
        with pin_template_date(day):
            tokens.append(build_local_judge(str(model), Hardware()).tokenize_prompt(prompt))
    assert tokens[0] == tokens[1]
