"""A small RL run of two-turn episodes that records the trainer's inputs and weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import pluton
from pluton.model.weights import get_storage_layout
from pluton.rl import grpo
from tests.helpers.support import (
    TINY_EOS_TOKEN,
    compute_hf_logprobs,
    edit_json,
    load_hf_model,
    read_rows,
    write_rows,
)

# A file `hold-N` blocks task N between its turns. A file `die-N` kills the process, once.
EPISODE = """\
import asyncio, os
from pathlib import Path

class Letters:
    def __init__(self, row):
        self.n, self.replies = row["n"], []

    async def step(self, reply):
        self.replies.append(reply.content)
        if self.replies[1:]:
            Path(f"graded-by-{os.getpid()}").touch()
            return sum(map(ord, "".join(self.replies))) % 101 / 100
        if Path(f"die-{self.n}").exists():
            os.remove(f"die-{self.n}")
            os._exit(1)
        while Path(f"hold-{self.n}").exists():
            Path(f"held-{self.n}").touch()
            await asyncio.sleep(0.01)
        return "more"
"""
TASKS, STEPS, TEMPERATURE = 12, 4, 0.7


class RlRunRecorder:
    """Runs recipes in the current directory, with relative paths."""

    def __init__(self, model):
        self.model, self.groups, self.weights = shutil.copytree(model, "model"), [], []
        self.after_update = lambda: None
        # Truncation ends an episode, and random weights rarely sample EOS, so add many EOS IDs.
        edit_json(
            Path("model/generation_config.json"), eos_token_id=[TINY_EOS_TOKEN, *range(170, 256)]
        )
        write_rows(Path("tasks.jsonl"), [{"prompt": f"task {n}", "n": n} for n in range(TASKS)])
        Path("letters.py").write_text(EPISODE)
        self.env = {"env": "custom", "data": "tasks.jsonl", "episode": "letters.py:Letters"}

    def __call__(self, cluster, out="out", top=(), **changes):
        stage = {"name": "rl", "kind": "rl", "envs": [self.env], "steps": STEPS, "lr": 3e-3}
        stage |= {"prompts_per_step": TASKS // STEPS, "group_size": 3, "max_new_tokens": 8}
        stage |= {"max_lag": 1, "temperature": TEMPERATURE} | changes
        recipe = {"model": str(self.model), "device": "cpu", "precision": "fp32", **dict(top)}
        Path("r.yaml").write_text(json.dumps(recipe | {"cluster": cluster, "stages": [stage]}))
        pluton.run("r.yaml", out)
        return read_rows(Path(out, "rl/metrics.jsonl"))

    def assert_each_prompt_once(self):
        groups = [group for step in self.groups for group in step]
        prompts = [group[0].conversation.messages[0].content for group in groups]
        assert sorted(prompts) == sorted(f"task {n}" for n in range(TASKS))
        assert all(len(group) == 3 for group in groups)
        assert all(rollout.reward is not None for group in groups for rollout in group)

    @torch.no_grad()
    def assert_logprobs_match_versions(self, max_lag):
        """Single-version episodes must have transformers' log-probs for that version's weights."""
        reference_model, checked = load_hf_model(self.model), set()
        for step, groups in enumerate(self.groups):
            for rollout in (rollout for group in groups for rollout in group):
                versions = {version for _, reply in rollout.calls for version in reply.versions}
                assert step - max_lag <= min(versions) <= max(versions) <= step
                if len(versions) == 1:
                    reference_model.load_state_dict(self.weights[min(versions)], strict=False)
                    prompt, reply = rollout.calls[-1]
                    expected = compute_hf_logprobs(
                        reference_model, prompt + reply.tokens, TEMPERATURE
                    )
                    assert reply.logprobs == pytest.approx(expected[len(prompt) - 1 :], abs=1e-3)
                    checked |= versions
        first, last = (self.weights[n]["model.norm.weight"] for n in (0, max(checked)))
        assert not torch.equal(first, last)


@pytest.fixture
def runs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorder, original_update = RlRunRecorder(tiny), grpo.update_policy

    def update(trainer, groups, settings, *rest):
        if not settings.lora:
            read_weight = trainer.get_weight_reader()
            recorder.weights.append(
                {
                    name: read_weight(name).clone()
                    for name in get_storage_layout(trainer.model.config)
                }
            )
        metrics = original_update(trainer, groups, settings, *rest)
        recorder.groups.append([group.rollouts for group in groups])
        recorder.after_update()
        return metrics

    monkeypatch.setattr(grpo, "update_policy", update)
    return recorder
