"""The GRPO step of `timings.py` in TRL's GRPOTrainer, which generates with transformers."""

import gc
import random
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.gpu.support import GpuMetrics, get_synchronized_time
from benchmarks.gpu.transformers_peer import PLANS, select_decoding_kernels
from pluton.device import Device

# The first step allocates the optimizer state. Of two timed steps, the faster is reported.
_WARM_UP_STEPS, _TIMED_STEPS = 1, 2


def _build_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """A token's text is its id. EOS is outside the model's vocabulary, so no reply ends early."""
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(size + 1)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=str(size), pad_token=str(size - 1)
    )


class _PhaseTimer(TrainerCallback):
    """Times generation and training separately. The reward call is the boundary between them."""

    def __init__(self, device: Device, lengths: list[int]) -> None:
        self._device, self._lengths, self._rng = device, lengths, random.Random(0)
        self.generation_context, self.timestamps = ExitStack(), list[float]()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.generation_context.enter_context(select_decoding_kernels())
        self.timestamps.append(get_synchronized_time(self._device))

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.timestamps.append(get_synchronized_time(self._device))
        self.generation_context.close()
        if list(map(len, completion_ids)) != self._lengths:
            raise AssertionError("TRL's replies differ from Pluton's in number or length")
        return [self._rng.random() for _ in completion_ids]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.timestamps.append(get_synchronized_time(self._device))


def _time_plan(
    peer: Any,
    device: Device,
    prompts: list[list[int]],
    group_size: int,
    new_tokens: int,
    **plan: Any,
) -> GpuMetrics:
    timer = _PhaseTimer(device, [new_tokens] * len(prompts))
    rows = Dataset.from_dict({"prompt": [" ".join(map(str, p)) for p in prompts[::group_size]]})
    with tempfile.TemporaryDirectory() as directory, timer.generation_context:
        config = GRPOConfig(
            directory,
            use_cpu=not device.is_cuda,
            bf16=False,  # the weights are already in the compute dtype
            num_generations=group_size,
            max_completion_length=new_tokens,
            pad_to_multiple_of=None,  # shapes are constant already, so padding only adds work
            epsilon_high=0.28,
            learning_rate=1e-6,
            max_steps=_WARM_UP_STEPS + _TIMED_STEPS,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **plan,
        )
        tokenizer = _build_tokenizer(peer.config.vocab_size)
        for model_config in (
            peer.config,
            peer.generation_config,
        ):  # overrides their default EOS tokens
            model_config.bos_token_id, model_config.eos_token_id = None, tokenizer.eos_token_id
            model_config.pad_token_id = tokenizer.pad_token_id
        trainer = GRPOTrainer(
            peer, timer.reward, config, rows, processing_class=tokenizer, callbacks=[timer]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = torch.tensor(timer.timestamps, dtype=torch.float64).view(-1, 3).diff()
    generation_seconds, training_seconds = seconds[_WARM_UP_STEPS:].min(0).values.tolist()
    return {"generating": generation_seconds, "training": training_seconds}


def time_step(
    create_peer: Callable[[], Any],
    device: Device,
    prompts: list[list[int]],
    group_size: int,
    new_tokens: int,
    cache: str,
) -> GpuMetrics:
    """Uses the first plan that fits in memory. Each prompt is repeated `group_size` times.

    `cache` is `dynamic`, `static` (which compiles the decoding step) or `paged`.
    """
    if device.is_cuda and torch.cuda.device_count() > 1:
        raise RuntimeError("TRL would use every GPU. Choose one with CUDA_VISIBLE_DEVICES.")
    length = len(prompts[0]) + new_tokens
    sizes = [size for size in range(1, len(prompts) + 1) if len(prompts) % size == 0]
    for max_tokens, recompute in PLANS:
        size = max(size for size in sizes if size == 1 or size * length <= max_tokens)
        plan = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": len(prompts) // size,
            "gradient_checkpointing": recompute,
            "cache_implementation": "static" if cache == "static" else None,
            "use_transformers_continuous_batching": cache == "paged",
        }
        try:
            phase_seconds = _time_plan(
                create_peer(), device, prompts, group_size, new_tokens, **plan
            )
            return phase_seconds | {"micro_batch_tokens": size * length, "checkpointing": recompute}
        except torch.OutOfMemoryError:
            print(f"TRL ran out of memory with {plan}.")
        gc.collect()  # outside `except`, where the exception still references the trainer
    raise MemoryError("TRL ran out of memory with every plan")
