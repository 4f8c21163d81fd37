import asyncio
import random

import pytest
from scipy import stats

import pluton
from pluton.core.confidence_intervals import compute_change_interval, compute_score_interval
from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.core.policy import Completion
from pluton.core.settings import GenerationSettings
from pluton.envs.base import Episode, StepResult
from pluton.envs.rollout import LocalEpisodeRunner
from pluton.envs.timeout import InactivityTimeout
from pluton.model.handle import ModelHandle
from tests.helpers.support import write_rows


def score_with_reward_code(tmp_path, code, rows):
    (tmp_path / "r.py").write_text(code)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return pluton.score(data, "python", reward=f"{tmp_path}/r.py:score")


def test_async_reward_function_receives_message(tmp_path):
    code = "async def score(row, message): return row.pop('k') * len(message.reasoning)"
    row = {"k": 2, "response": {"content": "a", "reasoning_content": "abc"}}
    assert score_with_reward_code(tmp_path, code, [row]) == [
        row | {"reward": 6, "reward_reason": "the reward function returned 6.0"}
    ]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def scor(reply): ...", "Did you mean `scor`"),
        ("def score(completions): ...", "asks for `completions`"),
        ("def score(reply, response=None): ...", "asks for `response`"),
        ("def score(): ...", "takes nothing"),
        ("\ndef score(", "line 2"),
        ("\n\nimport nothing_here", "line 3: ModuleNotFoundError"),
    ],
)
def test_invalid_reward_file_is_rejected(tmp_path, code, cause):
    with pytest.raises(UserError, match=cause):
        score_with_reward_code(tmp_path, code, [{"response": "a"}])


def test_two_turn_episode_trains_only_sampled_tokens(tiny):
    chat = ModelHandle.open(tiny).chat

    class MockPolicy:
        context_length = 99

        async def generate(self, prompt, sampling, on_token):
            tokens = chat.tokenizer.encode("ok<|im_end|>")
            return Completion(tokens, [-1.0] * 3, [0] * 3, "stop")

    class TwoTurnEpisode(Episode):
        max_turns = 2

        def __init__(self):
            self.steps = iter([StepResult(messages=(Message("user", "again"),)), StepResult(0.5)])

        async def start(self):
            return Conversation((Message("user", "go"),))

        async def step(self, reply):
            return next(self.steps)

    runner = LocalEpisodeRunner(MockPolicy(), chat, GenerationSettings())
    rollout = asyncio.run(runner.run_episode(TwoTurnEpisode(), InactivityTimeout(9), 0))
    [sample], [expected] = rollout.build_samples(1.0), chat.build_samples(rollout.conversation)
    assert (rollout.reward, sample.tokens, sample.mask) == (0.5, expected.tokens, expected.mask)
    assert list(sample.extras["sampled_logprobs"]) == [-float(trained) for trained in sample.mask]


@pytest.mark.parametrize("correct_count", [0, 1, 13, 40])
def test_binary_score_interval_matches_wilson(correct_count):
    expected = stats.binomtest(correct_count, 40).proportion_ci(method="wilson")
    actual = compute_score_interval([1.0] * correct_count + [0.0] * (40 - correct_count))
    assert actual == pytest.approx((correct_count / 40, *expected))


def test_change_interval_matches_paired_t_test():
    rng = random.Random(0)
    before, after = ([rng.random() for _ in range(9)] for _ in range(2))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert compute_change_interval([*before, None], [*after, 1])[1:] == pytest.approx(
        tuple(expected)
    )


def test_score_splits_reasoning_like_rl(tmp_path):
    code = "def score(reply, **more): return (reply, more['message'].reasoning) == ('5', '4?')"
    assert (
        score_with_reward_code(tmp_path, code, [{"response": "<think>4?</think>5"}])[0]["reward"]
        == 1
    )
