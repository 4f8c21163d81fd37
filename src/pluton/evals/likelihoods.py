"""The log-likelihood interface that perplexity and lm-eval require of a model."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from pluton.core.console import track_progress
from pluton.core.policy import Policy

ContinuationPair = tuple[Sequence[int], Sequence[int]]  # context and continuation, both non-empty


class LikelihoodModel(Policy, Protocol):
    def compute_likelihoods(
        self, pairs: Sequence[ContinuationPair]
    ) -> Iterator[tuple[int, float, bool]]:
        """Yields each pair's index, its log-prob, and whether greedy decoding would produce it."""


def collect_likelihoods(
    model: LikelihoodModel, pairs: Sequence[ContinuationPair], label: str
) -> list[tuple[float, bool]]:
    """Returns the results in the order of `pairs`. An empty continuation has log-prob 0."""
    indices = [index for index, (_, continuation) in enumerate(pairs) if continuation]
    results = [(0.0, True)] * len(pairs)
    with track_progress(label, len(indices)) as advance:
        for position, logprob, is_greedy in model.compute_likelihoods(
            [pairs[index] for index in indices]
        ):
            results[indices[position]] = logprob, is_greedy
            advance("")
    return results
