"""Runs the episodes of one group, in the trainer's process or in an environment worker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pluton.chat.renderer import ChatRenderer
from pluton.core.policy import (
    Completion,
    ForwardingPolicy,
    Policy,
    PolicyCall,
    Rollout,
    SampledToken,
    SamplingParams,
)
from pluton.core.settings import GenerationSettings
from pluton.data.io.rows import Row
from pluton.envs.rollout import LocalEpisodeRunner
from pluton.envs.task_set import TaskSet


class GroupRequest(NamedTuple):
    env_index: int
    row: Row
    generation: GenerationSettings
    seeds: list[int]
    max_length: int | None = None


RunGroup = Callable[[GroupRequest, Policy], Awaitable[Sequence[Rollout]]]


@dataclass(frozen=True)
class GroupRunner:
    renderer: ChatRenderer
    task_sets: Sequence[TaskSet]

    async def run_group(self, request: GroupRequest, policy: Policy) -> Sequence[Rollout]:
        policy = _LengthLimitedPolicy(policy, request.max_length) if request.max_length else policy
        runner = LocalEpisodeRunner(policy, self.renderer, request.generation)
        return await self.task_sets[request.env_index].run_group(request.row, runner, request.seeds)

    async def run_group_with_remote_policy(
        self, request: GroupRequest, policy: Policy
    ) -> Sequence[Rollout]:
        """Aborts the group on a policy error, so that no agent is graded on a generator failure."""
        capturing_policy = _ErrorCapturingPolicy(policy)
        group_task = asyncio.create_task(self.run_group(request, capturing_policy))
        awaitables: list[asyncio.Future[Any]] = [group_task, capturing_policy.error_future]
        try:
            await asyncio.wait(awaitables, return_when=asyncio.FIRST_COMPLETED)
        finally:
            group_task.cancel()
            await asyncio.wait([group_task])  # cancellation closes its sandboxes
        if capturing_policy.error_future.done():
            raise capturing_policy.error_future.result()
        return group_task.result()


class _LengthLimitedPolicy(ForwardingPolicy):
    """Limits the policy's context length to `max_length`."""

    def __init__(self, policy: Policy, max_length: int) -> None:
        self._policy, self.context_length = policy, min(max_length, policy.context_length)

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        on_token: Callable[[SampledToken], None] | None = None,
    ) -> Completion:
        max_new_tokens = min(sampling.max_new_tokens, self.context_length - len(prompt))
        return await super().generate(
            prompt, replace(sampling, max_new_tokens=max_new_tokens), on_token
        )

    async def _forward_call[T](self, call: PolicyCall[T]) -> T:
        return await call(self._policy)


class _ErrorCapturingPolicy(ForwardingPolicy):
    """Sets `error_future` when a call fails, and blocks that call until it is cancelled."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.context_length = policy, policy.context_length
        self.error_future = asyncio.Future[Exception]()

    async def _forward_call[T](self, call: PolicyCall[T]) -> T:
        try:
            return await call(self._policy)
        except Exception as error:
            if not self.error_future.done():
                self.error_future.set_result(error)
        return await asyncio.Future[T]()
