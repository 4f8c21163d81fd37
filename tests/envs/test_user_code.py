import json
import os
import subprocess
import time

import psutil
import pytest

import pluton
from pluton.core.errors import UserError
from tests.helpers.project import PLUTON
from tests.helpers.support import read_rows, write_rows

GUESS = """
import os

class Guess:
    def __init__(self, row):
        self.turns, self.target_turns = 0, row["turns"]

    {0}def start(self):
        return f"Speak {{self.target_turns}} times."

    {0}def step(self, reply):
        self.turns += 1
        return "Again." if self.turns < self.target_turns else 10 + len(reply.content)

    {0}def close(self):
        with open(os.path.join(os.path.dirname(__file__), "closed"), "a") as file:
            file.write("x")
"""


@pytest.mark.parametrize("prefix", ["", "async "])
def test_custom_episode_trains_over_several_turns(tiny, tmp_path, prefix):
    (tmp_path / "games").mkdir()
    (tmp_path / f"games/guess{len(prefix)}.py").write_text(GUESS.format(prefix))
    write_rows(tmp_path / "tasks.jsonl", [{"turns": 3}])
    name = "games.guess0:Guess" if not prefix else "games/guess6.py:Guess"
    env = {"env": "custom", "data": "tasks.jsonl", "episode": name, "workers": 2}
    stage = {"name": "rl", "kind": "rl", "envs": env, "steps": 1, "prompts_per_step": 2}
    stage |= {"max_new_tokens": 300, "group_size": 4, "keep_rollouts": 8}
    recipe = {"model": str(tiny), "precision": "fp32", "stages": [stage]}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    pluton.run(tmp_path / "r.yaml", tmp_path / "out")
    [line] = read_rows(tmp_path / "out/rl/metrics.jsonl")
    assert line["logprob_gap"] < 1e-4 and line["trained_tokens"] == line["generated_tokens"]
    assert (tmp_path / "games/closed").read_text() == "x" * 8
    rows = read_rows(tmp_path / "out/rl/rollouts/step-000001.jsonl")
    complete_rows = [row for row in rows if not row.get("cut_off")]
    assert complete_rows and all(row["reward"] == 0 for row in rows if len(row["messages"]) < 6)
    for row in complete_rows:
        prompts = [message["content"] for message in row["messages"][::2]]
        assert prompts == ["Speak 3 times.", "Again.", "Again."]
        assert row["reward"] == 10 + len(row["messages"][-1]["content"])


def test_endless_episode_is_truncated_with_zero_reward(tiny, tmp_path):
    (tmp_path / "guess.py").write_text(GUESS.format(""))
    data = write_rows(tmp_path / "tasks.jsonl", [{"turns": 99}])
    options = {"episode": f"{tmp_path}/guess.py:Guess", "max_turns": 2, "max_new_tokens": 4}
    score = pluton.evaluate(tiny, "custom", data, **options)
    assert (score.score, score.cut_off, score.unscored) == (0, 1, 0)


def test_message_rejected_by_template_gives_minimum_reward(tiny, tmp_path):
    code = GUESS.format("").replace('"Again."', '"\\ud83d"')
    (tmp_path / "guess.py").write_text(code)
    data = write_rows(tmp_path / "tasks.jsonl", [{"turns": 1}, {"turns": 2}])
    options = {"episode": f"{tmp_path}/guess.py:Guess", "temperature": 1, "max_new_tokens": 2000}
    score = pluton.evaluate(tiny, "custom", data, **options)
    assert (score.rewards[1], score.failed, score.unscored) == (0, 1, 0)


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("e.py:E", "def E(row): ...", "should be a class"),
        ("e.py:E", "class E:\n    def step(self, reply): ...", "should be a class"),
        ("e.py:E", "import os; os._exit(3)", "cannot be loaded: .*status 3"),
        ("no_such_package.e:E", "", "no package `no_such_package`"),
    ],
)
def test_invalid_episode_class_is_rejected(tmp_path, monkeypatch, name, code, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.py").write_text(code)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    with pytest.raises(UserError, match=message):
        pluton.score(data, "custom", episode=name)


def test_sync_reward_keeps_state_and_can_use_signals_and_asyncio(tmp_path):
    (tmp_path / "r.py").write_text(
        "import asyncio, signal\ncalls = []\ndef score(reply):\n    print('noise')\n"
        "    signal.signal(signal.SIGALRM, print)\n    calls.append(1)\n"
        "    return asyncio.run(asyncio.sleep(0, len(calls)))\n"
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"response": "a"}] * 3)
    command = [*PLUTON, "score", data, "--env", "python", "--set", f"reward={tmp_path}/r.py:score"]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [json.loads(line)["reward"] for line in stdout.splitlines()] == [1, 2, 3]


def test_hung_worker_exits_when_pluton_is_killed(tmp_path):
    pid_link = tmp_path / "pid"
    (tmp_path / "r.py").write_text(
        f"import os, re\ndef score(reply):\n    os.symlink(str(os.getpid()), '{pid_link}')\n"
        "    re.match('(a*)*b', 'a' * 30)\n"  # which holds the GIL
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"response": "a"}])
    command = [*PLUTON, "score", data, "--env", "python", "--reward", f"{tmp_path}/r.py:score"]
    with subprocess.Popen(command) as process:
        while not pid_link.is_symlink():
            assert process.poll() is None
            time.sleep(0.01)
        worker = psutil.Process(int(os.readlink(pid_link)))  # noqa: PTH115
        process.kill()
    for _ in range(500):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.01)
    worker.kill()
    pytest.fail("the worker is still running")
