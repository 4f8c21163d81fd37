"""Shapes the rewards of a group of rollouts, and computes their advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from pluton.core.confidence_intervals import get_overflow_scale
from pluton.core.policy import Rollout
from pluton.rewards.failures import apply_min_reward, get_min_reward
from pluton.rl.settings import Baseline, GrpoSettings

_STD_EPSILON = 1e-4  # as in TRL
_REWARD_RELATIVE_TOLERANCE = 2e-7  # rewards within this relative distance are equal in fp32
_MAX_ADVANTAGE = 1e12  # larger ones could overflow the gradient norm in fp32


@dataclass(frozen=True)
class ShapedGroup:
    """The rollouts of one task, each with the reward and the length penalty that training uses."""

    rollouts: Sequence[Rollout]
    rewards: Sequence[float | None]  # None excludes the rollout from training
    penalties: Sequence[float]  # separate, because they alone are not a learning signal

    @property
    def has_reward_variance(self) -> bool:
        return _has_variance(self.rewards)


def shape_rewards(
    rollouts: Sequence[Rollout], settings: GrpoSettings, min_reward: float = 0.0
) -> ShapedGroup:
    """Applies all of RL's reward shaping: failure rewards, truncation and length penalties.

    `min_reward` is the environment's lowest reward in earlier steps, and at most 0.
    """
    rollouts = apply_min_reward(rollouts, get_min_reward(rollouts, min_reward))
    rewards = [_apply_truncation_policy(rollout, settings) for rollout in rollouts]
    penalties = [_compute_length_penalty(rollout, settings) for rollout in rollouts]
    # A reply whose grading failed gets the largest penalty, or it could beat a wrong reply.
    pairs = list(zip(rollouts, penalties, strict=True))
    largest = max((penalty for rollout, penalty in pairs if rollout.reward is not None), default=0)
    penalties = [largest if rollout.failure else penalty for rollout, penalty in pairs]
    return ShapedGroup(rollouts, rewards, penalties)


def _apply_truncation_policy(rollout: Rollout, settings: GrpoSettings) -> float | None:
    if not rollout.generated_tokens:
        return None
    if not rollout.is_truncated or settings.cut_off == "grade":
        return rollout.reward
    return None if settings.cut_off == "mask" else settings.cut_off


def _has_variance(rewards: Sequence[float | None]) -> bool:
    scored = [reward for reward in rewards if reward is not None]
    return bool(scored) and max(scored) - min(scored) > _REWARD_RELATIVE_TOLERANCE * max(
        map(abs, scored)
    )


def _compute_length_penalty(rollout: Rollout, settings: GrpoSettings) -> float:
    """DAPO's overlong penalty grows over the last `overlong_buffer` tokens before the limit."""
    penalty = rollout.penalty + settings.budget_penalty * rollout.is_over_budget
    if settings.overlong_buffer and rollout.calls:
        longest = max(len(completion.tokens) for _, completion in rollout.calls)
        excess = max(0, longest - (settings.max_new_tokens - settings.overlong_buffer))
        penalty += settings.overlong_penalty * excess / settings.overlong_buffer
    return penalty


def compute_advantages(
    rewards: Sequence[float | None], baseline: Baseline, penalties: Sequence[float] = ()
) -> list[float | None]:
    """Returns the advantages. An unscored rollout gets None, and is excluded from the baseline.

    If only `penalties` differ, they are not normalized: divided by their own standard deviation,
    a tiny penalty would weigh as much as a correct answer.
    """
    totals = [None if r is None else r - p for r, p in zip_longest(rewards, penalties, fillvalue=0)]
    if not _has_variance(totals):
        return [None if total is None else 0.0 for total in totals]
    overflow_scale = get_overflow_scale([total for total in totals if total is not None])
    totals = [None if total is None else total / overflow_scale for total in totals]
    scored = [total for total in totals if total is not None]
    mean = statistics.fmean(scored)
    if baseline == "leave_one_out":  # equivalent to subtracting the mean of the other rewards
        scale = overflow_scale * len(scored) / (len(scored) - 1)
    else:
        scale = (
            1 / (statistics.stdev(scored) + _STD_EPSILON)
            if _has_variance(rewards)
            else overflow_scale
        )
    return [
        None if total is None else max(-_MAX_ADVANTAGE, min((total - mean) * scale, _MAX_ADVANTAGE))
        for total in totals
    ]
