"""Environment workers on Ray. Each runs complete groups, and calls their generators directly."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from pluton.chat.files import ChatFiles, pin_template_date
from pluton.chat.renderer import ChatRenderer
from pluton.core import interrupt
from pluton.core.errors import RunError, error_context
from pluton.core.event_loop import run_async, run_in_new_thread
from pluton.core.policy import Policy, Rollout
from pluton.distributed.ray.actors import Actor, PlacementGroupHandle, RuntimeEnv
from pluton.envs.base import EnvSettings
from pluton.envs.task_set import TaskSet
from pluton.rewards.composition import GraderProvider
from pluton.rewards.settings import RewardSettings
from pluton.rl.episodes import GroupRequest, GroupRunner
from pluton.rl.inference.ray_handles import RayActorWorker
from pluton.rl.inference.supervisor import WorkerLostError, WorkerSupervisor

_CLOSE_TIMEOUT_SECONDS = 10


class LoadableGraders(GraderProvider, Protocol):
    def get_load_metrics(self, rewards: Iterable[RewardSettings]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class EnvWorkerSpec:
    envs: Sequence[EnvSettings]
    files: ChatFiles
    create_graders: Callable[[], LoadableGraders]


class EnvWorkerActor(Actor):
    """Runs environments on a thread with Pluton's event loop, to which their clients are bound."""

    async def open(self, runtime_env: RuntimeEnv, spec: EnvWorkerSpec) -> None:
        runtime_env.apply()
        self._stop, started = asyncio.Event(), Future[None]()
        self._thread_future = asyncio.wrap_future(
            run_in_new_thread(partial(self._run_thread, spec, started))
        )
        awaitables = [self._thread_future, asyncio.wrap_future(started)]
        for finished in (await asyncio.wait(awaitables, return_when=asyncio.FIRST_COMPLETED))[0]:
            with error_context("on an environment worker"):
                finished.result()

    def _run_thread(self, spec: EnvWorkerSpec, started: Future[None]) -> None:
        async def serve_until_stopped() -> None:
            self._loop, initial_tasks = asyncio.get_running_loop(), asyncio.all_tasks()
            started.set_result(None)
            await self._stop.wait()
            for task in (remaining_tasks := asyncio.all_tasks() - initial_tasks):
                task.cancel()
            await asyncio.gather(*remaining_tasks, return_exceptions=True)

        with pin_template_date(spec.files.template_date), ExitStack() as stack:
            renderer, graders = (
                ChatRenderer(spec.files),
                stack.enter_context(closing(spec.create_graders())),
            )
            task_sets = []
            for env in spec.envs:
                # Reading rows also initializes the environment. Each request carries its own row.
                task_sets.append(replace(TaskSet.load(env, None, renderer, graders), rows=[]))
                stack.callback(task_sets[-1].environment.close)
            graders.get_load_metrics(reward for env in spec.envs for reward in env.rewards)
            self._group_runner = GroupRunner(renderer, task_sets)
            run_async(serve_until_stopped())

    async def run_group(self, request: GroupRequest, policy: Policy) -> Sequence[Rollout]:
        coroutine = self._group_runner.run_group_with_remote_policy(request, policy)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        await self._thread_future


class _EnvWorker(RayActorWorker):
    actor_lost_error = WorkerLostError

    async def close(self) -> None:
        """Shuts down gracefully, because a kill would leak containers and sandbox directories."""
        if self._is_open:
            with suppress(RunError, TimeoutError):
                await asyncio.wait_for(self.call("close"), _CLOSE_TIMEOUT_SECONDS)


class RayEnvWorkerPool:
    def __init__(
        self,
        placement_group: PlacementGroupHandle,
        bundle_indices: range,
        spec: EnvWorkerSpec,
        max_restarts: int,
        reset_after_tasks: int,
    ) -> None:
        def start_worker(index: int) -> _EnvWorker:
            return _EnvWorker(
                f"environment worker {index}",
                placement_group,
                bundle_indices[index],
                EnvWorkerActor,
                spec,
            )

        self._supervisor = WorkerSupervisor(
            start_worker, len(bundle_indices), WorkerLostError, max_restarts, reset_after_tasks
        )

    async def run_group(self, request: GroupRequest, policy: Policy) -> Sequence[Rollout]:
        return await self._supervisor.run(lambda worker: worker.call("run_group", request, policy))

    def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(worker.close() for worker in self._supervisor.workers))

        with interrupt.disable_checks():
            run_async(close_all())
