"""Runs an engine on a dedicated thread, so that its steps block no other event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from pluton.core.policy import (
    Completion,
    ForwardingPolicy,
    PolicyCall,
    SampledToken,
    SamplingParams,
)
from pluton.engine.engine import Engine


class ThreadedEngine(ForwardingPolicy):
    def __init__(self, create_engine: Callable[[], Engine]) -> None:
        """`create_engine` runs on that thread too, as a second OpenMP pool would slow the first."""

        async def create_on_thread() -> Engine:
            return create_engine()

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._engine = self._submit(create_on_thread()).result()
        except Exception:
            self.close()
            raise
        self.context_length = self._engine.context_length
        self.max_batch_size = self._engine.scheduler.config.max_rows

    def _submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        on_token: Callable[[SampledToken], None] | None = None,
    ) -> Completion:
        call_soon: Any = asyncio.get_running_loop().call_soon_threadsafe
        return await super().generate(prompt, sampling, on_token and partial(call_soon, on_token))

    async def _forward_call[T](self, call: PolicyCall[T]) -> T:
        return await asyncio.wrap_future(self._submit(call(self._engine)))

    def get_load_metrics(self) -> dict[str, int]:
        scheduler = self._engine.scheduler
        return {
            "running_sequences": len(scheduler.running),
            "waiting_sequences": len(scheduler.waiting),
            "cache_tokens": scheduler.pool.used_count * scheduler.pool.block_size,
        }

    def close(self) -> None:
        async def cancel_all() -> None:
            other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in other_tasks:
                task.cancel()
            await asyncio.gather(*other_tasks, return_exceptions=True)

        self._submit(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
