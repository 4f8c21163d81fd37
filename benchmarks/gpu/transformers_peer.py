"""The workloads of `timings.py` in eager transformers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.support import autocast
from pluton.device import Device

# Micro-batch tokens and activation checkpointing, from the fastest to the lowest in memory.
PLANS = ((16384, False), (8192, False), (4096, False), (2048, False), (8192, True))


def select_decoding_kernels() -> AbstractContextManager[Any]:
    """Excludes cuDNN attention, which builds a plan for each length, so for each decoded token."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


@contextmanager
def disable_determinism() -> Iterator[None]:
    """Temporarily disables the deterministic algorithms that Pluton enables for the process."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=True)


def generate(peer: Any, prompts: Sequence[list[int]], new_tokens: int, sample: bool) -> Tensor:
    """Returns the left-padded prompts followed by their replies."""
    max_length = max(map(len, prompts))
    tokens = torch.tensor([[-1] * (max_length - len(p)) + p for p in prompts], device=peer.device)
    options = {"do_sample": True, "top_k": 0} if sample else {"do_sample": False}
    with select_decoding_kernels():
        return peer.generate(
            tokens.clamp(min=0),
            attention_mask=tokens >= 0,
            max_new_tokens=new_tokens,
            eos_token_id=None,
            pad_token_id=0,
            **options,
        )


class PeerTrainer:
    """Uses fp32 weights with autocast and fused AdamW, which matches Pluton's numerics."""

    def __init__(self, peer: Any, device: Device) -> None:
        self._peer, self._device = peer.train(), device
        self._optimizer = torch.optim.AdamW(peer.parameters(), 1e-6, fused=True)
        self._plans = list(PLANS)

    @property
    def plan(self) -> dict[str, float]:
        return {"micro_batch_tokens": self._plans[0][0], "checkpointing": self._plans[0][1]}

    def step(self, tokens_BS: Tensor, trained_count: int) -> None:
        """Trains on each row's last `trained_count` tokens, with the first plan that fits."""
        while True:
            try:
                return self._step(tokens_BS, trained_count, *self._plans[0])
            except torch.OutOfMemoryError:
                if len(self._plans) == 1:
                    raise
                del self._plans[0]
            finally:
                self._optimizer.zero_grad()

    def _step(
        self, tokens_BS: Tensor, trained_count: int, max_tokens: int, recompute: bool
    ) -> None:
        if recompute:
            self._peer.gradient_checkpointing_enable()
        for rows in tokens_BS.split(max(1, max_tokens // tokens_BS.shape[1])):
            with autocast(self._device):
                logits = self._peer(rows, logits_to_keep=trained_count + 1, use_cache=False).logits
                targets = functional.pad(rows[:, -trained_count:], (0, 1), value=-100)
                loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            del logits
            (loss * len(rows) / len(tokens_BS)).backward()
        torch.nn.utils.clip_grad_norm_(self._peer.parameters(), 1.0)
        self._optimizer.step()
