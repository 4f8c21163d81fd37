"""A small project on the tiny model: a recipe of SFT and RL, with its data and reward."""

import re
import subprocess
import sys
import time

import torch
from safetensors.torch import load_file

from tests.helpers.support import read_rows, write_rows

PLUTON = [sys.executable, "-m", "pluton.cli"]
RECIPE = """\
model: {model}
device: cpu
keep_eval_overlap: true
evals:
  - {{name: vowels, env: python, data: tasks.jsonl, reward: "rewards.py:score", max_new_tokens: 6}}
stages:
  - name: sft
    kind: sft
    data: chats.jsonl
    epochs: 2
    batch_size: 4
    lr: 1e-3
    checkpoint_every: 1
  - name: rl
    kind: rl
    envs:
      - {{env: python, data: tasks.jsonl, reward: "rewards.py:score", weight: 3}}
      - {{env: math, data: tasks.jsonl}}
    steps: 6
    prompts_per_step: 3
    group_size: 4
    max_new_tokens: 8
    lr: 1e-3
    kl: 0.1
    dynamic_sampling: true
    checkpoint_every: 2
"""
REWARD = """\
def score(reply, row):
    return sum(letter.isascii() and letter.islower() for letter in reply) / 8
"""


def write_project(directory, model):
    directory.mkdir(exist_ok=True)
    chats = [
        [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": "la" * n}]
        for n in range(1, 11)
    ]
    write_rows(directory / "chats.jsonl", [{"messages": chat} for chat in chats])
    write_rows(directory / "tasks.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(7)])
    (directory / "rewards.py").write_text(REWARD)
    (directory / "recipe.yaml").write_text(RECIPE.format(model=model))
    return directory / "recipe.yaml"


def assert_same_run(out, expected):
    for stage in ("sft", "rl"):
        actual_weights, expected_weights = (
            load_file(run / stage / "model/model.safetensors") for run in (out, expected)
        )
        assert all(
            torch.equal(actual_weights[name], expected_weights[name]) for name in expected_weights
        )
        assert read_untimed_metrics(out / stage) == read_untimed_metrics(expected / stage)


def read_untimed_metrics(directory):
    lines = read_rows(directory / "metrics.jsonl")
    timing_pattern = re.compile("second|utilisation")
    return [
        {key: value for key, value in line.items() if not timing_pattern.search(key)}
        for line in lines
    ]


def start_run_process(recipe, out, *overrides):
    command = [*PLUTON, "run", recipe, "--out", out, *(f"--set={x}" for x in overrides)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_while_running(process, is_ready):
    while not is_ready():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
