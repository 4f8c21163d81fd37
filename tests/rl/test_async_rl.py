import asyncio
import json
import signal
import time
from collections import Counter

import pytest

import pluton
from pluton.core import interrupt
from pluton.core.errors import GradingError
from pluton.core.interrupt import Interrupted
from pluton.core.policy import Completion
from pluton.core.settings import GenerationSettings
from pluton.engine.engine import Engine
from pluton.envs.python.env import PythonSettings
from pluton.envs.rollout import LocalEpisodeRunner
from pluton.envs.timeout import InactivityTimeout
from pluton.model.handle import ModelHandle
from pluton.rl import grpo
from pluton.rl.inference.backend import ColocatedBackend
from pluton.rl.rollout_pool import select_thinking_mode
from pluton.train.trainer import Trainer
from tests.helpers.support import read_rows, write_rows

LETTERS = "    return sum(letter.isascii() and letter.islower() for letter in reply) / 8\n"


@pytest.fixture
def run(tiny, tmp_path):
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": f"task {n}", "n": n} for n in range(100)])

    def run(reward="async def score(reply):\n", env=(), top=(), **changes):
        (tmp_path / "r.py").write_text("import asyncio, os, time\n" + reward + LETTERS)
        source = {"env": "python", "data": "tasks.jsonl", "reward": "r.py:score", **dict(env)}
        stage = {"name": "rl", "kind": "rl", "envs": [source], "steps": 6, "prompts_per_step": 2}
        stage |= {"group_size": 4, "max_new_tokens": 8, "lr": 1e-3, "max_lag": 1}
        recipe = {"model": str(tiny), "device": "cpu", "precision": "fp32", **dict(top)}
        (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"stages": [stage | changes]}))
        pluton.run(tmp_path / "r.yaml", tmp_path / "out")
        return read_rows(tmp_path / "out/rl/metrics.jsonl")

    return run


@pytest.fixture
def trained(monkeypatch):
    """Records the groups of each completed update."""
    steps, original = [], grpo.update_policy

    def record_update(trainer, groups, *rest):
        metrics = original(trainer, groups, *rest)
        steps.append([group.rollouts for group in groups])
        return metrics

    monkeypatch.setattr(grpo, "update_policy", record_update)
    return steps


def get_prompts(groups):
    return [group[0].conversation.messages[0].content for group in groups]


@pytest.mark.parametrize("max_lag", [0, 1, 2])
def test_token_staleness_is_bounded_by_max_lag(run, trained, max_lag):
    lines = run(max_lag=max_lag)
    lags = [
        {step - v for group in groups for r in group for v in r.calls[0][1].versions}
        for step, groups in enumerate(trained)
    ]
    assert [max(step_lags) for step_lags in lags] == [line["oldest_lag"] for line in lines]
    assert min(map(min, lags)) == 0 and max(map(max, lags)) == max_lag
    assert all((line["logprob_gap"] < 1e-4) == (line["lag"] == 0) for line in lines)
    assert all(3 < line["entropy"] < 5.6 and 0 < line["length"] <= 8 for line in lines)


def test_in_flight_weight_update_keeps_kv_cache(run, trained, monkeypatch):
    """Step 2 starts while step 1 trains, and is paused halfway until the update completes."""
    generate_step, decode, started = grpo.RolloutPool._generate_step, Engine._step, []

    async def generate_steps_in_order(pool):
        started.append(asyncio.current_task())
        await asyncio.gather(*started[:-1])
        return await generate_step(pool)

    def pause_halfway(engine):
        is_halfway = any(request.tokens[3:] for request in engine.scheduler.running)
        if not (started[0].done() and engine.version == 0 and is_halfway):
            decode(engine)

    def delay_update(*arguments, original=Trainer._update_weights):
        while not (started[1].done() or any(r.tokens[3:] for r in engines[0].scheduler.running)):
            time.sleep(0.001)
        original(*arguments)

    engines = []
    monkeypatch.setattr(
        Engine, "_step", lambda engine: (engines.append(engine), pause_halfway(engine))
    )
    monkeypatch.setattr(Trainer, "_update_weights", delay_update)
    monkeypatch.setattr(ColocatedBackend, "_wait_until_half_sampled", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(grpo.RolloutPool, "_generate_step", generate_steps_in_order)
    run(steps=2)
    versions = [r.calls[0][1].versions for group in trained[1] for r in group]
    assert [0, 0, 0, 0, 1, 1, 1, 1] in versions


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("method", ["backward", "_update_weights"])
def test_stopping_and_resuming_trains_each_prompt_once(
    run, trained, tmp_path, monkeypatch, method, dynamic
):
    original, calls = getattr(Trainer, method), []

    def call_with_signal(*arguments):
        calls.append(1)
        if len(calls) % 2 == 0:
            signal.raise_signal(signal.SIGTERM)
            while not interrupt._received_signals:  # the main thread handles it
                pass
        return original(*arguments)

    monkeypatch.setattr(Trainer, method, call_with_signal)
    zero_reward_source = "async def score(reply, row):\n    if row['n'] % 3 == 0: return 0\n"
    for stops in range(20):  # noqa: B007
        try:
            lines = run(zero_reward_source, dynamic_sampling=dynamic, checkpoint_every=1)
            break
        except Interrupted:
            pass
    assert stops >= 2 and [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    seen = Counter(prompt for groups in trained for prompt in get_prompts(groups))
    assert len(trained) == 6 and set(seen.values()) == {1}
    state = json.loads((tmp_path / "out/rl/checkpoints/step-000006/state.json").read_text())
    [consumed_count], in_flight = state["position"]["drawn"], state["position"]["in_flight"]
    group_counts = [2 / line["varied_groups"] if dynamic else 2 for line in lines]
    assert consumed_count == pytest.approx(sum(group_counts)) and not in_flight


def test_asynchronous_and_on_policy_steps_have_the_same_prompts(run, trained):
    run(max_lag=0)
    run(max_lag=1)
    assert list(map(get_prompts, trained[:6])) == list(map(get_prompts, trained[6:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward_source", "cause"),
    [
        (
            "async def score(reply, first=[]):\n    if once(): await asyncio.sleep(99)\n",
            "timed out",
        ),
        ("def score(reply):\n    if once(): time.sleep(99)\n", "timed out after 3 seconds"),
        ("def score(reply):\n    if once(): os.abort()\n", "ended with status -6"),
        ("async def score(reply):\n    if once(): raise asyncio.CancelledError\n", "Cancelled"),
        ("def score(reply):\n    if once(): 1 / 0\n", "ZeroDivisionError"),
    ],
)
def test_one_straggler_or_crash_counts_as_wrong(run, tmp_path, reward_source, cause):
    once_source = (
        f"def once():\n    return not os.path.exists(p := '{tmp_path}/x') and not os.mkdir(p)\n"
    )
    lines = run(
        once_source + reward_source, {"timeout": 3 if "sleep" in reward_source else 600}, steps=3
    )
    assert sorted(line["failed"] for line in lines) == [0, 0, 1 / 8]
    rows = [row for path in (tmp_path / "out/rl/rollouts").iterdir() for row in read_rows(path)]
    [failed] = [row for row in rows if "failure" in row]
    assert failed["reward"] == 0
    assert cause in failed["failure"] and failed["messages"][-1]["role"] == "assistant"


def test_worker_crash_fails_only_that_tasks_replies(run):
    crashes = "def score(reply, row):\n    if row['n'] == 5: os._exit(3)\n"
    [line] = run(crashes, steps=1, prompts_per_step=100, max_new_tokens=1)
    assert line["failed"] == 0.01


def test_queued_call_does_not_time_out():
    async def run_queued_calls():
        timeout, lock = InactivityTimeout(0.4), asyncio.Lock()

        async def call():
            async with lock:
                return await asyncio.sleep(0.02, 1)

        return sum(await asyncio.gather(*(timeout.wait(call()) for _ in range(30))))

    assert asyncio.run(run_queued_calls()) == 30


def test_run_checkpoints_and_stops_above_max_failed(run, trained, tmp_path):
    flaky = "async def score(reply, calls=[]):\n    calls.append(1)\n"
    flaky += "    if len(calls) > 16 and len(calls) % 4: raise OSError('flaky')\n"
    with pytest.raises(
        GradingError, match=r"of `0-python`.*0\.4: .*tasks.jsonl, line \d+: OSError: flaky"
    ):
        run(flaky, max_failed=0.4, steps=8)
    [checkpoint] = (tmp_path / "out/rl/checkpoints").iterdir()
    assert checkpoint.name == f"step-{len(trained):06}" and 2 < len(trained) < 8
    assert len(run(flaky, max_failed=0.9, steps=8)) == len(trained) == 8


def test_always_hanging_reward_function_fails_early(run, tmp_path):
    hangs = f"def score(reply):\n    open('{tmp_path}/calls', 'a').write('x')\n    time.sleep(99)\n"
    with pytest.raises(GradingError, match=r"repeated failures|timed out"):
        run(hangs, {"timeout": 0.1}, prompts_per_step=8, max_lag=0)
    assert len((tmp_path / "calls").read_text()) < 8


def test_thinking_mode_fractions_hold_within_each_environment():
    weights = {"on": 5, "off": 3, "low": 2}
    for period in (1, 2, 3, 10):
        modes = Counter(select_thinking_mode(index * period, weights) for index in range(1000))
        assert modes == pytest.approx({mode: 100 * n for mode, n in weights.items()}, abs=12)


def test_mixed_thinking_modes_with_reasoning_budget(run, trained):
    changes = {"thinking": {"on": 1, "off": 1, "low": 1}, "reasoning_budget": 5, "max_lag": 0}
    top = {"chat_template": "granite"}
    lines = run(top=top, steps=2, prompts_per_step=6, max_new_tokens=16, **changes)
    for line in lines:
        assert line["logprob_gap"] < 1e-4 and line["over_budget"] > 0.5
        assert line["reward/thinking-on"] < 0.1 < line["reward/thinking-low"]
        assert line["length/thinking-low"] <= 13 < line["length/thinking-off"]
    forced = [r.is_over_budget for groups in trained for group in groups for r in group]
    assert 0.2 < sum(forced) / len(forced) < 0.5


@pytest.mark.parametrize(
    ("script", "reasoning", "content", "trained_text"),
    [
        ("abcdefghij<|im_end|>", "abcd", "efghij", "abcdefghij<|im_end|>"),
        ("a</think>cdefg<|im_end|>", "a", "cdefg", "a</think>cdefg<|im_end|>"),
    ],
)
def test_forced_reasoning_end_tokens_are_not_trained(
    tiny, tmp_path, script, reasoning, content, trained_text
):
    renderer = ModelHandle.open(tiny, "granite").chat
    remaining_tokens = renderer.tokenizer.encode(script)

    class ScriptedPolicy:
        context_length = 999

        async def generate(self, prompt, sampling, on_token):
            tokens = [remaining_tokens.pop(0) for _ in remaining_tokens[: sampling.max_new_tokens]]
            count = len(tokens)
            return Completion(
                tokens, [-1.0] * count, [0] * count, "length" if remaining_tokens else "stop"
            )

    (tmp_path / "r.py").write_text("async def score(reply): return 1")
    environment = PythonSettings(data="unread", reward=f"{tmp_path}/r.py:score").open()
    runner = LocalEpisodeRunner(
        ScriptedPolicy(), renderer, GenerationSettings(thinking="low", reasoning_budget=4)
    )
    rollout = asyncio.run(
        runner.run_episode(environment.episode({"prompt": "?"}), InactivityTimeout(9), 0)
    )
    [reply], [sample] = rollout.response_messages, rollout.build_samples(1)
    assert (reply.reasoning, reply.content) == (reasoning, content)
    targets = [
        token for token, is_trained in zip(sample.tokens, sample.mask, strict=True) if is_trained
    ]
    assert renderer.tokenizer.decode(targets) == trained_text
    assert list(sample.extras["sampled_logprobs"]) == [
        -float(is_trained) for is_trained in sample.mask
    ]
