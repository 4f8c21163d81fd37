import asyncio
from dataclasses import replace

import pytest

from pluton.core.messages import Conversation, Message
from pluton.core.settings import GenerationSettings
from pluton.distributed.hardware import Hardware
from pluton.engine.engine import Engine
from pluton.envs.base import Episode, StepResult
from pluton.envs.rollout import LocalEpisodeRunner
from pluton.envs.timeout import InactivityTimeout
from pluton.model.handle import ModelHandle
from pluton.train.loss import nll_loss
from pluton.train.settings import TrainSettings
from pluton.train.trainer import Trainer


class MultiTurnEpisode(Episode):
    max_turns = 128

    def __init__(self, role, turns):
        self.role, self.remaining_turns = role, turns

    async def start(self):
        return Conversation((Message("user", "Begin. " * 30),))

    async def step(self, reply):
        self.remaining_turns -= 1
        return (
            StepResult(messages=(Message(self.role, "UNTRAINED"),))
            if self.remaining_turns
            else StepResult(1.0)
        )


class ConstrainedPolicy:
    """Constrains a random model to `xx</think>yy` and EOS, sampling each letter."""

    def __init__(self, policy, chat):
        self.policy, self.chat, self.context_length = policy, chat, policy.context_length

    def get_token_mask(self, tokens):
        pattern = ["abc", "abc", "\n", "</think>", "\n", "def", "def", "<|im_end|>"]
        allowed = self.chat.tokenizer.encode(pattern[len(tokens)])
        return bytes(token in allowed for token in range(self.chat.tokenizer.size))

    async def generate(self, prompt, sampling, on_token):
        return await self.policy.generate(prompt, replace(sampling, grammar_matcher=self))


@pytest.mark.slow
@pytest.mark.parametrize(("role", "turns"), [("tool", 128), ("user", 8)])
def test_history_is_computed_once_also_where_reasoning_is_dropped(tiny, monkeypatch, role, turns):
    """A tool's result keeps the reasoning in the history, and a user's message drops it."""
    model, computed = ModelHandle.open(tiny, "granite", trains_thinking=True), []
    decoder = model.load(Hardware(device="cpu", precision="fp32").select_device())
    engine = Engine(decoder, model.chat.tokenizer.decode)
    engine.context_length = 9999
    prefill = engine.runner.prefill

    def record_prefill(token_ids, batch):
        computed.extend(token_ids)
        prefill(token_ids, batch)

    monkeypatch.setattr(engine.runner, "prefill", record_prefill)
    runner = LocalEpisodeRunner(
        ConstrainedPolicy(engine, model.chat), model.chat, GenerationSettings(temperature=1)
    )
    rollout = asyncio.run(
        runner.run_episode(MultiTurnEpisode(role, turns), InactivityTimeout(99), 0)
    )
    samples, last = rollout.build_samples(1.0), len(rollout.calls[-1][0])
    assert (len(rollout.calls), len(samples)) == (turns, 1 if role == "tool" else turns)
    assert len(computed) < last + turns
    targets = [
        t for s in samples for t, is_trained in zip(s.tokens, s.mask, strict=True) if is_trained
    ]
    assert targets == [token for _, reply in rollout.calls for token in reply.tokens]
    result = Trainer(decoder, TrainSettings()).backward(samples, nll_loss)
    assert result.computed_tokens <= last + 8 * len(samples)
