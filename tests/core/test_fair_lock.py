"""The lock that `Device.device_lock` returns on CUDA."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pluton.core.fair_lock import FairLock
from pluton.device import Device


async def record_acquisition(lock, order, name):
    async with lock:
        order.append(name)


def assert_acquired_without_yielding(lock):
    order = []
    with pytest.raises(StopIteration):
        record_acquisition(lock, order, "caller").send(None)
    assert order == ["caller"]


def test_uncontended_cuda_lock_does_not_yield():
    assert_acquired_without_yielding(Device(torch.device("cuda"), torch.bfloat16).device_lock())


def test_waiters_acquire_in_order_before_the_previous_owner():
    lock, order = FairLock(), []

    async def run():
        async with lock:
            tasks = [asyncio.create_task(record_acquisition(lock, order, i)) for i in range(3)]
            await asyncio.sleep(0)
        await record_acquisition(lock, order, "previous owner")
        await asyncio.gather(*tasks)

    asyncio.run(run())
    assert order == [0, 1, 2, "previous owner"]


@pytest.mark.parametrize("is_granted", [False, True])
@pytest.mark.parametrize("loop_iterations", [0, 1, 3])
def test_cancelled_waiter_passes_the_lock_on(is_granted, loop_iterations):
    lock, order = FairLock(), []

    async def hold_forever():
        async with lock:
            await asyncio.Event().wait()

    async def cancel_later(task):
        for _ in range(loop_iterations):
            await asyncio.sleep(0)
        task.cancel()

    async def run():
        async with lock:
            cancelled = asyncio.create_task(hold_forever())
            successor = asyncio.create_task(record_acquisition(lock, order, "successor"))
            await asyncio.sleep(0)
            if not is_granted:
                await cancel_later(cancelled)
        if is_granted:
            await cancel_later(cancelled)
        await asyncio.wait_for(successor, 60)

    asyncio.run(run())
    assert order == ["successor"]
    assert_acquired_without_yielding(lock)


def test_waiter_on_a_closed_loop_is_skipped():
    lock, loop = FairLock(), asyncio.new_event_loop()
    owner, waiter = lock.__aenter__(), lock.__aenter__()

    async def enqueue_waiter():
        await owner
        waiter.send(None)

    loop.run_until_complete(enqueue_waiter())
    loop.close()
    asyncio.run(lock.__aexit__())
    assert_acquired_without_yielding(lock)
    waiter.close()
    assert_acquired_without_yielding(lock)


def test_cuda_lock_is_exclusive_across_threads_with_cancellation():
    device, count = Device(torch.device("cuda"), torch.bfloat16), 0

    async def increment_count():
        nonlocal count
        async with device.device_lock():
            previous_count = count
            await asyncio.sleep(0)
            count = previous_count + 1

    async def run():
        for _ in range(200):
            cancelled = asyncio.create_task(increment_count())
            await asyncio.sleep(0)
            cancelled.cancel()
            await asyncio.wait_for(increment_count(), 60)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: asyncio.run(run()), range(3)))
    assert count == 600
