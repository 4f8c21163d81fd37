"""Verifies, before training, that a vLLM server's log-probs match the trainer's."""

import asyncio
import statistics
from functools import partial
from typing import NamedTuple

from pluton.chat.renderer import ChatRenderer
from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.core.policy import SamplingParams
from pluton.core.samples import build_samples_from_turns
from pluton.rl.inference.supervisor import GeneratorLostError
from pluton.rl.inference.vllm_client import CONTROL_TIMEOUT_SECONDS, VllmPolicy, send_vllm_request
from pluton.train.trainer import Trainer

SAME_CONFIG_HINT = "Serve a model with the config.json of the one that the stage trains."
_PROBE_TEXT = "In 1,024 words or fewer, explain why `sorted(x)[::-1]` isn't always a stable sort."
_PROBE_COUNT, _PROBE_TOKENS, _TOP_LOGPROB_COUNT = 4, 32, 5
_MAX_LOGPROB_GAP = 0.1  # nats per token; Pluton's engine in bf16 differs by about a tenth of this


class ServedModelInfo(NamedTuple):
    model: str
    context_length: int


async def fetch_served_model(url: str, renderer: ChatRenderer) -> ServedModelInfo:
    """Validates the server with read-only requests, because it may be the wrong one."""
    send_request = partial(send_vllm_request, url, timeout_seconds=CONTROL_TIMEOUT_SECONDS)
    try:
        model_info = (await send_request("/v1/models"))["data"][0]
        served = ServedModelInfo(model_info["id"], int(model_info["max_model_len"]))
        tokenize_request = {
            "model": served.model,
            "prompt": _PROBE_TEXT,
            "add_special_tokens": False,
        }
        tokens = (await send_request("/tokenize", tokenize_request))["tokens"]
    except GeneratorLostError as error:
        raise UserError(f"`cluster.vllm`: {error}. Start vLLM there, or correct the URL.") from None
    except LookupError, TypeError:
        raise UserError(f"`cluster.vllm`: the server at {url} is not vLLM.") from None
    if tokens != renderer.tokenizer.encode(_PROBE_TEXT):
        raise UserError(
            f"`cluster.vllm`: {url} runs another model, `{served.model}`: its tokenizer differs. "
            + SAME_CONFIG_HINT
        )
    try:
        await send_request("/weight_info")
    except (UserError, GeneratorLostError) as error:
        raise UserError(
            f"{error}. Weight updates require vLLM 0.36 or later, started with "
            "VLLM_SERVER_DEV_MODE=1."
        ) from None
    return served


async def check_sampling(policy: VllmPolicy, trainer: Trainer, renderer: ChatRenderer) -> None:
    """Raises UserError on a mismatch. The server must have the trainer's current weights."""
    prompt = renderer.encode_prompt(Conversation((Message("user", _PROBE_TEXT),)))[
        : policy.context_length // 2
    ]
    full_temperature_range, half_temperature_range = [
        await _measure_logprob_range(policy, prompt, temperature) for temperature in (1.0, 0.5)
    ]
    if (
        half_temperature_range < 1.5 * full_temperature_range
    ):  # halving the temperature should double the range
        raise UserError(
            f"`cluster.vllm`: the log-probs of {policy.url} ignore the temperature. "
            "Start it with `--logprobs-mode processed_logprobs`."
        )
    probes = (
        SamplingParams(_PROBE_TOKENS, trainer.temperature, seed=n) for n in range(_PROBE_COUNT)
    )
    replies = await asyncio.gather(*(policy.generate(prompt, probe) for probe in probes))
    samples = [build_samples_from_turns([(prompt, reply.tokens, None)])[0] for reply in replies]
    gap = statistics.fmean(
        abs(trainer_logprob - server_logprob)
        for reply, scored in zip(
            replies, trainer.compute_logprobs(samples).split_by_sample(), strict=True
        )
        for trainer_logprob, server_logprob in zip(
            scored[len(prompt) :].tolist(), reply.logprobs, strict=True
        )
    )
    if not gap <= _MAX_LOGPROB_GAP:
        raise UserError(
            f"`cluster.vllm`: {policy.url} runs another model, or a quantized one: with the "
            f"trainer's weights, its log-probs differ from the trainer's by {gap:.2f} per token. "
            + SAME_CONFIG_HINT
        )


async def _measure_logprob_range(
    policy: VllmPolicy, prompt: list[int], temperature: float
) -> float:
    """Returns the difference between the highest and lowest of the top log-probs."""
    choice = await policy.request_completion(
        prompt, SamplingParams(1, temperature), logprobs=_TOP_LOGPROB_COUNT
    )
    top_logprobs = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)[
        :_TOP_LOGPROB_COUNT
    ]
    return top_logprobs[0] - top_logprobs[-1]
