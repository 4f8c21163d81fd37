"""Real NeMo-Gym resource servers grade correct and incorrect episodes of their example rows.

PLUTON_TEST_NEMO_GYM names a Python that has nemo-gym installed.
"""

import asyncio
import json
import os
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from pluton.core.messages import Message
from pluton.core.settings import GenerationSettings
from pluton.envs.nemo_gym.env import NemoGymSettings
from pluton.envs.rollout import LocalEpisodeRunner
from pluton.envs.task_set import TaskSet
from pluton.model.handle import ModelHandle
from pluton.serve.listener import bind_socket
from tests.helpers.external_programs import build_tool_call, encode_reply, require_program
from tests.helpers.serving import ScriptedPolicy

FINAL_REPLY = Message("assistant", "Done.")
GROUP_SIZE = 4


def build_counter_replies(row, is_correct):
    remainder = row["expected_count"] - row["initial_count"] - is_correct
    calls = [build_tool_call("increment_counter", count=count) for count in (1, "many", remainder)]
    return [*calls, build_tool_call("verify"), build_tool_call("get_counter_value"), FINAL_REPLY]


def build_workplace_replies(row, is_correct):
    calls = row["ground_truth"] if is_correct else row["ground_truth"][:-1]
    replies = [build_tool_call(call["name"], **json.loads(call["arguments"])) for call in calls]
    return [*replies, FINAL_REPLY]


def build_mcqa_replies(row, is_correct):
    letter = next(x for x in "ABCDEFGHIJ" if (x == row["expected_answer"]) == is_correct)
    return [Message("assistant", f"\\boxed{{{letter}}}")]


REPLY_BUILDERS = {
    "example_session_state_mgmt": build_counter_replies,
    "workplace_assistant": build_workplace_replies,
    "mcqa": build_mcqa_replies,
}


def build_policy(chat, replies):
    def select_reply(prompt):
        turn_index = chat.tokenizer.decode(prompt).count("<|im_start|>assistant") - 1
        return encode_reply(chat, replies[turn_index])

    return ScriptedPolicy(chat, select_reply)


@contextmanager
def start_server(python, name, home):
    script = Path(__file__).resolve().with_name("nemo_gym_server.py")
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "OTEL_SDK_DISABLED": "true"}
    variables |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "RAY_USAGE_STATS_ENABLED": "0"}
    with bind_socket("127.0.0.1", 0) as listener:
        command = [python, script, name, str(listener.fileno())]
        with subprocess.Popen(
            command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE, env=variables, cwd=home
        ) as process:
            try:
                assert b"ready\n" in process.stdout, f"The server {name} did not start."
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.terminate()


async def collect_rewards(name, tasks, chat, is_correct):
    """Runs all episodes concurrently, so that state shared between sessions changes a reward."""
    settings = GenerationSettings(max_new_tokens=2000, thinking="off")

    def run_group(row):
        policy = build_policy(chat, REPLY_BUILDERS[name](row.values, is_correct))
        return tasks.run_group(row, LocalEpisodeRunner(policy, chat, settings), range(GROUP_SIZE))

    groups = await asyncio.gather(*map(run_group, tasks.rows))
    return {rollout.failure or rollout.reward for group in groups for rollout in group}


@pytest.mark.parametrize("name", REPLY_BUILDERS)
def test_correct_episodes_score_one_and_incorrect_ones_zero(tiny, tmp_path, name):
    python = require_program("PLUTON_TEST_NEMO_GYM")
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site_packages = Path(subprocess.check_output([python, "-c", script], text=True).strip())
    data_path = site_packages / "resources_servers" / name / "data/example.jsonl"
    chat = ModelHandle.open(tiny, "granite", trains_thinking=True).chat
    with start_server(python, name, tmp_path) as url:
        tasks = TaskSet.load(NemoGymSettings(data=data_path, url=url))
        with closing(tasks.environment):
            for expected in (1, 0):
                assert asyncio.run(collect_rewards(name, tasks, chat, bool(expected))) == {expected}
