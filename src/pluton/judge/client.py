"""Wraps one judge with a concurrency limit, a cache and a circuit breaker."""

import asyncio
import math
import time
from typing import Protocol

from pluton.judge.cache import RatingCache
from pluton.judge.rubric import (
    JudgePrompt,
    JudgeUnavailableError,
    Ratings,
    UnjudgeableSampleError,
    UnscoredError,
)

MAX_CONSECUTIVE_JUDGE_FAILURES = 32
COOLDOWN_SECONDS = 30.0  # after that many failures, until calls are sent again


class Judge(Protocol):
    name: str
    identity: str  # changes whenever its ratings could
    max_concurrency: int

    async def rate_prompt(self, prompt: JudgePrompt) -> Ratings:
        """Raises UnscoredError if there are no ratings."""

    async def close(self) -> None:
        """Frees memory and connections. The next `rate_prompt` acquires them again."""


class JudgeClient:
    def __init__(self, judge: Judge, cache: RatingCache | None = None) -> None:
        self.judge, self._cache = judge, cache
        self._semaphore = asyncio.Semaphore(judge.max_concurrency)
        self._consecutive_failures = 0
        self.last_failure, self._is_outage = "", False
        self.rated_count = self.failure_count = 0
        self.was_paused, self._paused_until = False, -math.inf

    async def rate_prompt(self, prompt: JudgePrompt) -> Ratings:
        """Raises UnscoredError if there are no ratings."""
        async with self._semaphore:
            if self._cache is None:
                ratings = await self._call_judge(prompt)
            elif cached_ratings := self._cache.get(
                key := self._cache.compute_key(self.judge.identity, prompt)
            ):
                ratings = cached_ratings
            else:
                self._cache.put(key, ratings := await self._call_judge(prompt))
        self.rated_count += 1
        return ratings

    async def _call_judge(self, prompt: JudgePrompt) -> Ratings:
        if time.monotonic() < self._paused_until:
            # Samples that caused the pause must not make later ones unscored.
            error_class = JudgeUnavailableError if self._is_outage else UnscoredError
            raise error_class(f"not sent, as the judge kept failing: {self.last_failure}")
        try:
            ratings = await self.judge.rate_prompt(prompt)
            if not all(map(math.isfinite, ratings.values())):
                raise JudgeUnavailableError("its probabilities are not finite")
        except UnscoredError as failure:
            if not isinstance(failure, UnjudgeableSampleError):
                self._consecutive_failures += 1
                self.failure_count += 1
                self._is_outage = isinstance(failure, JudgeUnavailableError)
                if self._consecutive_failures >= MAX_CONSECUTIVE_JUDGE_FAILURES:
                    self.was_paused, self._paused_until = True, time.monotonic() + COOLDOWN_SECONDS
            self.last_failure = str(failure)
            raise
        self._consecutive_failures, self._paused_until = 0, -math.inf
        return ratings
