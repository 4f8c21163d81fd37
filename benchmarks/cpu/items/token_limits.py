"""Sampling with a large `max_new_tokens`, against a small one that no reply reaches either.

Both sides sample the same replies, so any difference is the cost of the limit itself.
"""

import asyncio
import random
from collections.abc import Iterator
from functools import partial

from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.runner import BenchmarkTrial, Item, Run, Target

LARGE_LIMIT, SMALL_LIMIT, CONTEXT_LENGTH = 130_000, 2048, 131_072
VOCAB_SIZE, PROMPT_LENGTH, GROUP_SIZE = 4096, 64, 16
STOP_TOKENS = frozenset(range(32))  # logits are nearly uniform, so a reply has about 128 tokens


def sample_replies(max_new_tokens: int, group_count: int) -> Metrics:
    """Returns the fastest of three rounds, each with its own prompts and seeds."""
    import torch

    from pluton.core.policy import SamplingParams
    from pluton.device import choose_device
    from pluton.engine.engine import Engine
    from pluton.model.config import ModelConfig
    from pluton.model.decoder import Decoder

    hf_config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": CONTEXT_LENGTH,
    }
    device, rng = choose_device(), random.Random(0)
    model = Decoder(ModelConfig.from_hf(hf_config), device).to_empty(device=device.torch_device)
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=1.0 if weight.ndim == 1 else 0.0, std=0.02)
    engine = Engine(model, str)

    async def sample_round() -> int:
        prompts = [rng.choices(range(VOCAB_SIZE), k=PROMPT_LENGTH) for _ in range(group_count)]
        create_params = partial(SamplingParams, max_new_tokens, stop_tokens=STOP_TOKENS)
        replies = await asyncio.gather(
            *(
                engine.generate(prompt, create_params(seed=rng.getrandbits(31)))
                for prompt in prompts
                for _ in range(GROUP_SIZE)
            )
        )
        if any(reply.stop != "stop" for reply in replies):
            raise RuntimeError(f"A reply reached max_new_tokens={max_new_tokens}.")
        return sum(len(reply.tokens) for reply in replies)

    rounds = [time_call(lambda: asyncio.run(sample_round())) for _ in range(3)]
    seconds, token_count = min(rounds, key=lambda result: result[0] / result[1])
    return {"seconds": seconds, "work": token_count}


def _measure_limit(max_new_tokens: int, trial: BenchmarkTrial) -> Metrics:
    return trial.call(
        sample_replies, max_new_tokens=max_new_tokens, group_count=trial.scale_count(4, 1)
    )


def list_items() -> Iterator[Item]:
    large = Run("sample-long-limit", partial(_measure_limit, LARGE_LIMIT), 12)
    peer_label = f"Pluton, at {SMALL_LIMIT:,}"
    small = Run("sample-short-limit", partial(_measure_limit, SMALL_LIMIT), 12, peer_label)
    title = f"Sampling at `max_new_tokens: {LARGE_LIMIT}`"
    yield Item(
        large.name, title, "Python", "random, 9M", large, small, "tokens", Target("speed", 0.9)
    )
