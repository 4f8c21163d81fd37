"""Estimates RL and eval workloads from sampled prompts, without opening an environment."""

import random
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from pluton.chat.renderer import ChatRenderer
from pluton.core.data_paths import parse_stage_reference
from pluton.core.errors import UserError
from pluton.core.messages import Thinking
from pluton.core.samples import Sample
from pluton.envs.base import Environment, EnvSettings
from pluton.envs.ruler.env import RulerSettings
from pluton.evals.settings import EvalSettings
from pluton.model.handle import ModelHandle
from pluton.rewards.settings import ModelRewardSettings
from pluton.rl.settings import GrpoSettings
from pluton.stages.preflight.data_sample import sample_data_rows
from pluton.stages.preflight.workload import (
    MAX_STEP_SAMPLES,
    MAX_STEP_TOKENS,
    GenerationWorkload,
    Workload,
    interleave_by_weight,
)

_MAX_PROMPTS = 16
_MAX_RULER_LENGTH = 2**14
_DEFAULT_PROMPT_TOKENS, _DEFAULT_TASK_COUNT = 256, 100  # for generated tasks
# Typical values in the built-in recipes.
_REWARD_VARIANCE_FRACTION = 1 / 3  # of groups, with non-identical rewards
_SHARED_PREFIX_FRACTION, _MAX_SHARED_PREFIX_TOKENS = 0.6, 32  # of a reply's tokens
_TIME_WARNING = "the reply length is assumed, and later turns, tools and judges add to this time."


def shrink_env(env: EnvSettings) -> EnvSettings:
    """Reduces a RULER env, since generating all of its long prompts takes minutes."""
    if not isinstance(env, RulerSettings):
        return env
    length = min(max(env.lengths or [env.length]), _MAX_RULER_LENGTH)
    return env.model_copy(update={"samples": 1, "length": length, "lengths": []})


def _sample_prompts(
    env: EnvSettings, chat: ChatRenderer, thinking: Thinking | None
) -> tuple[list[Sequence[int]], float]:
    """Returns sampled prompts and the task count, or defaults for rows without a plain prompt."""
    with suppress(UserError):
        if env.data and all(
            isinstance(path, Path) and not parse_stage_reference(path) for path in env.data
        ):
            data_sample, plain = sample_data_rows(env.data, env.fields), Environment(env)
            rows = data_sample.items[:_MAX_PROMPTS]
            return [
                chat.encode_prompt(plain.build_prompt(row.values), thinking) for row in rows
            ], data_sample.total_count
    length = getattr(env, "length", None) or _DEFAULT_PROMPT_TOKENS
    return [_generate_random_tokens(length, random.Random(0))], _DEFAULT_TASK_COUNT


def _generate_random_tokens(length: int, rng: random.Random) -> "array[int]":
    return array("i", islice(cycle(rng.choices(range(256), k=min(length, 999))), length))


def _build_dummy_episode(prompt: Sequence[int], length: int, rng: random.Random) -> Sample:
    """The replies of a group have a common prefix, which packing deduplicates."""
    prefix_length = min(int(length * _SHARED_PREFIX_FRACTION), _MAX_SHARED_PREFIX_TOKENS)
    tokens = [*prompt, *range(prefix_length), *_generate_random_tokens(length - prefix_length, rng)]
    return Sample(tokens, bytearray(len(prompt)) + b"\1" * length)


def _estimate_reply_lengths(sft_reply_lengths: Sequence[int], limit: int) -> list[int]:
    """Uses the reply lengths of the last SFT stage, or else half of `limit`."""
    return [max(1, min(length, limit)) for length in sft_reply_lengths or [limit // 2]]


def estimate_rl_workload(
    stage: GrpoSettings,
    envs: Sequence[EnvSettings],
    model: ModelHandle,
    sft_reply_lengths: Sequence[int],
) -> Workload:
    rng = random.Random(0)
    context = min(stage.max_length or model.config.context_length, model.config.context_length)
    pools = [
        _sample_prompts(env, model.chat, next(iter(stage.thinking_weights)))[0] for env in envs
    ]
    count = min(stage.prompts_per_step, _MAX_PROMPTS)
    env_indices = interleave_by_weight([getattr(env, "weight", 1) for env in envs], count)
    prompts = [pools[env][n % len(pools[env])][: context - 2] for n, env in enumerate(env_indices)]
    limit = min(stage.max_new_tokens, context - max(map(len, prompts)))
    replies, groups = _estimate_reply_lengths(sft_reply_lengths, limit), stage.prompts_per_step
    rounds = (
        min(1 / _REWARD_VARIANCE_FRACTION, stage.max_sampling_rounds)
        if stage.dynamic_sampling
        else 1
    )
    generation = GenerationWorkload(
        prompts, groups * rounds, stage.group_size, fmean(replies), limit
    )

    mean_tokens = generation.mean_prompt_tokens + generation.mean_reply_tokens
    max_samples = max(1, min(MAX_STEP_SAMPLES, int(MAX_STEP_TOKENS / mean_tokens)))
    sample_prompts = [
        prompt for prompt in prompts for _ in range(min(stage.group_size, max_samples))
    ][:max_samples]
    samples = [
        _build_dummy_episode(prompt, length, rng)
        for prompt, length in zip(sample_prompts, cycle(replies))
    ]
    trained_fraction = 1 if stage.kl or stage.dynamic_sampling else _REWARD_VARIANCE_FRACTION
    trained_count = trained_fraction * groups * stage.group_size
    # The reference model, the old log-probs and a reward model each need a forward pass.
    has_reward_model = any(isinstance(r, ModelRewardSettings) for env in envs for r in env.rewards)
    forward_passes = bool(stage.kl) + (1 - 1 / stage.updates_per_step) + has_reward_model
    batch_scale = trained_count / len(samples)
    return Workload(
        stage.steps,
        round(stage.steps * generation.reply_count * mean_tokens),
        samples,
        batch_scale,
        max(map(len, prompts)) + limit,
        stage.steps * forward_passes * trained_count * mean_tokens,
        generation,
        time_warning=_TIME_WARNING,
    )


def estimate_eval_workload(
    entry: EvalSettings, model: ModelHandle, sft_reply_lengths: Sequence[int]
) -> GenerationWorkload | None:
    if not entry.is_environment:
        return None
    prompts, count = _sample_prompts(entry, model.get_chat_renderer(entry.plain), entry.thinking)
    if max(map(len, prompts)) >= model.config.context_length:
        return None
    tasks, limit = min(count, entry.limit or count), entry.max_new_tokens
    return GenerationWorkload(
        prompts,
        tasks,
        entry.attempt_count,
        fmean(_estimate_reply_lengths(sft_reply_lengths, limit)),
        limit,
    )
