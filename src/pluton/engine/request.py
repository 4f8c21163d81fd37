"""The state of one request, from its submission to its last token."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from pluton.chat.stop_strings import StopStringMatcher
from pluton.core.policy import Completion, SampledToken, SamplingParams, TopLogprobs
from pluton.engine.prefix_cache import RadixNode


@dataclass(eq=False)
class EngineRequest:
    prompt: list[int]
    sampling: SamplingParams
    on_token: Callable[[SampledToken], None] | None
    future: "asyncio.Future[Completion]"
    candidates: list[int] = field(default_factory=list)  # scored at the first token
    candidate_logprobs: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    token_counts: Counter[int] = field(default_factory=Counter)  # for penalties
    stop_matcher: StopStringMatcher | None = None
    cached_tokens: int = 0
    bypass_count: int = 0  # later requests that were admitted while it waited
    # Set while it is admitted. The last known token is left out of the prefix cache: it is the
    # first to be decoded, which gives its logits with no special case.
    leaf: RadixNode | None = None
    blocks: list[int] = field(default_factory=list)  # for the tokens after `leaf`
    # The row of the step in flight that samples its next token, which the host has not read yet.
    pending_row: int | None = None

    def __post_init__(self) -> None:
        self._rng, self._uniforms = random.Random(self.sampling.seed), list[float]()
        sampling = self.sampling
        self.has_penalty = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self.has_logits_processor = bool(
            self.has_penalty or sampling.logit_bias or sampling.grammar_matcher
        )

    @cached_property
    def distinct_prompt_tokens(self) -> Tensor:
        return torch.tensor(self.prompt).unique()

    @property
    def output_count(self) -> int:
        """The number of sampled tokens, with the one in flight."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def remaining_count(self) -> int:
        return self.sampling.max_new_tokens - self.output_count

    @property
    def input_position(self) -> int:
        """The position of the token that is decoded next."""
        return len(self.prompt) + self.output_count - 1

    def get_uniform(self, index: int) -> float:
        """Returns the random number of output token `index`, however the steps were scheduled."""
        while len(self._uniforms) <= index:
            self._uniforms.append(self._rng.random())
        return self._uniforms[index]
