"""Client handles of Ray generator and environment actors. This module does not import torch."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pluton.core.errors import RunError
from pluton.core.policy import Completion, SampledToken, SamplingParams
from pluton.distributed.ray.actors import Actor, PlacementGroupHandle, RuntimeEnv, await_actor_call
from pluton.rl.inference.supervisor import GeneratorLostError, SupervisedWorker, WorkerPoolError

_MAX_CONCURRENT_CALLS = 10**5  # at Ray's default, weight updates would queue behind requests
_SCHEDULING_TIMEOUT_SECONDS = 300

_await_generator_call = partial(
    await_actor_call, actor_lost_error=GeneratorLostError, task_error=GeneratorLostError
)


class RayActorWorker(SupervisedWorker):
    actor_lost_error: type[RunError]
    task_error = RunError

    def __init__(
        self,
        name: str,
        placement_group: PlacementGroupHandle,
        bundle_index: int,
        actor_class: type[Actor],
        spec: Any,
    ) -> None:
        """`actor_class` must have an `open` method that takes a `RuntimeEnv` and `spec`."""
        self.name, self._ray = name, placement_group.ray
        self._actor = placement_group.start_actor(
            bundle_index, actor_class, max_concurrency=_MAX_CONCURRENT_CALLS
        )
        self._placement_ref = self._actor.get_placement.remote()
        self._open_ref, self._is_open = self._actor.open.remote(RuntimeEnv(), spec), False

    async def call(self, method: str, *arguments: Any) -> Any:
        await_call = partial(
            await_actor_call, actor_lost_error=self.actor_lost_error, task_error=self.task_error
        )
        if not self._is_open:
            try:
                await asyncio.wait_for(await_call(self._placement_ref), _SCHEDULING_TIMEOUT_SECONDS)
            except TimeoutError:
                raise WorkerPoolError(
                    f"The Ray cluster had no resources to schedule {self.name} for "
                    f"{_SCHEDULING_TIMEOUT_SECONDS} seconds. Check whether it has lost a node."
                ) from None
            await await_call(self._open_ref)
            self._is_open = True
        return await await_call(getattr(self._actor, method).remote(*arguments))

    def terminate(self) -> None:
        self._ray.kill(self._actor)


@dataclass
class RayPolicy:
    actor: Any
    context_length: int

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        on_token: Callable[[SampledToken], None] | None = None,
    ) -> Completion:
        assert on_token is None
        return await _await_generator_call(self.actor.generate.remote(prompt, sampling))

    async def score_next(self, prompt: Sequence[int], candidates: Sequence[int]) -> list[float]:
        return await _await_generator_call(self.actor.score_next.remote(prompt, candidates))
