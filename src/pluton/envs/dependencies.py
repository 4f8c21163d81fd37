"""Lists what an environment's rewards depend on, besides its settings and data."""

from collections.abc import Iterable
from typing import Any

from pluton.core.files import compute_file_digest
from pluton.core.hub import find_model
from pluton.envs.base import EnvSettings
from pluton.judge.builder import get_judge_revision
from pluton.rewards.settings import JudgedSettings, ModelRewardSettings


def get_reward_model_stages(envs: Iterable[EnvSettings]) -> list[str]:
    rewards = [reward for env in envs for reward in env.rewards]
    return [r.stage for r in rewards if isinstance(r, ModelRewardSettings) and r.stage]


def get_external_reward_inputs(envs: Iterable[EnvSettings]) -> list[Any]:
    """Returns what the rewards depend on besides the settings, the data and earlier stages."""
    inputs: list[Any] = []
    for env in envs:
        inputs += map(compute_file_digest, env.files_read())
        for reward in env.rewards:
            if isinstance(reward, JudgedSettings):
                inputs.append(get_judge_revision(reward.judge))
            elif isinstance(reward, ModelRewardSettings) and not reward.stage:
                inputs.append(find_model(reward.model).compute_revision())
    return inputs
