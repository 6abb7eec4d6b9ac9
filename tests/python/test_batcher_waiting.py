"""Getting from a Batcher, its capacity, closing it, and sharing it among threads."""

import asyncio
import ctypes
import gc
import os
import time
import weakref

import pytest
import torch
from support.compare import assert_same
from support.processes import descriptor_count
from support.waiting import PATIENCE, PROMPT, in_background, in_threads, is_blocked, results

import oxcart
from oxcart import Batcher

t = torch.tensor


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_get_waits_for_a_batch():
    batcher = Batcher(2)
    batcher.stack(t(1))
    getter = in_background(batcher.get)
    assert is_blocked(getter)
    batcher.stack(t(2))
    assert_same(getter.result(PROMPT), t([1, 2]))


@pytest.mark.parametrize("timeout", [0, 0.15])
def test_get_gives_up_at_its_timeout(timeout):
    start = time.monotonic()
    with pytest.raises(oxcart.Timeout):
        Batcher(2).get(timeout=timeout)
    assert timeout <= time.monotonic() - start < PROMPT


@pytest.mark.parametrize(("options", "last"), [({}, [t([4])]), ({"drop_last": True}, [])])
def test_iteration_ends_on_close_after_the_last_batch(options, last):
    batcher = Batcher(2)
    reader = in_background(list, iter(batcher))
    batcher.cat(torch.arange(5))
    assert is_blocked(reader)
    batcher.close(**options)
    assert_same(reader.result(PROMPT), [t([0, 1]), t([2, 3]), *last])


def test_a_closed_batcher_gives_what_it_has_and_takes_no_more():
    batcher = Batcher(1)
    batcher.stack(t(1))
    batcher.close()
    batcher.close()
    with pytest.raises(oxcart.BatchError, match="closed"):
        batcher.stack(t(2))
    assert_same(batcher.get(), t([1]))
    with pytest.raises(oxcart.BatchError, match="closed"):
        batcher.get()


def test_close_wakes_threads_that_wait_to_get_or_to_add():
    empty, full = Batcher(1), Batcher(1, capacity=1)
    full.stack(t(1))
    waiters = [in_background(empty.get), in_background(full.stack, t(2))]
    assert all(map(is_blocked, waiters))
    empty.close()
    full.close()
    assert [type(waiter.exception(PROMPT)) for waiter in waiters] == [oxcart.BatchError] * 2


@pytest.mark.parametrize("add", [Batcher.stack, Batcher.cat], ids=["stack", "cat"])
def test_adding_waits_while_capacity_batches_are_unread(add):
    batcher = Batcher(1, capacity=2)
    add(batcher, t([0]))
    add(batcher, t([1]))
    adder = in_background(add, batcher, t([2]))
    assert is_blocked(adder)
    assert batcher.get().item() == 0
    adder.result(PROMPT)
    assert [batcher.get().item() for _ in range(2)] == [1, 2]


def test_one_large_cat_cannot_block_itself():
    batcher = Batcher(2, capacity=1)
    in_background(batcher.cat, torch.arange(10)).result(PROMPT)
    assert len(batcher) == 5


def test_there_is_no_capacity_by_default():
    batcher = Batcher(1)
    for index in range(5000):
        batcher.stack(t(index))
    assert len(batcher) == 5000


@pytest.mark.parametrize("capacity", [None, 1])
def test_threads_that_add_and_get_lose_and_tear_nothing(capacity):
    batcher = Batcher(8, capacity=capacity)

    def add(thread):
        for ids in torch.arange(600 * thread, 600 * (thread + 1)).split(3):
            batcher.cat({"id": ids, "payload": ids[:, None].expand(3, 500)})

    readers = [in_background(list, iter(batcher)) for _ in range(3)]
    in_threads(4, add)
    batcher.close()
    batches = [batch for share in results(readers) for batch in share]
    for batch in batches:
        assert_same(batch["payload"], batch["id"][:, None].expand(8, 500))
    assert_same(torch.cat([batch["id"] for batch in batches]).sort().values, torch.arange(2400))


def test_awaiting_a_batch_leaves_the_loop_free():
    batcher = Batcher(2)

    async def main():
        asyncio.get_running_loop().call_later(0.05, batcher.cat, torch.arange(4))
        return [await batcher, await batcher]

    assert_same(run(main()), [t([0, 1]), t([2, 3])])


def test_async_iteration_follows_another_thread_until_close():
    batcher = Batcher(1, capacity=2)

    def produce():
        for index in range(200):
            batcher.stack(t(index))
        batcher.close()

    async def consume():
        return [batch.item() async for batch in batcher]

    in_background(produce)
    assert run(consume()) == list(range(200))


def test_each_awaiting_task_gets_a_batch_of_its_own():
    batcher = Batcher(1)

    async def main():
        async def take():
            return (await batcher).item()

        asyncio.get_running_loop().call_later(0.05, batcher.cat, torch.arange(5))
        return await asyncio.gather(*(take() for _ in range(5)))

    assert sorted(run(main())) == list(range(5))


def test_an_abandoned_await_takes_no_batch():
    batcher = Batcher(1)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher, 0.05)
        batcher.stack(t(1))
        return await batcher

    assert_same(run(main()), t([1]))


def test_abandoned_awaits_hold_no_descriptors():
    batcher = Batcher(1)

    def count_after(waits):
        for _ in range(waits):
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(batcher, 0.001))
        gc.collect()
        return descriptor_count(os.getpid())

    assert count_after(1) >= count_after(20)


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def allocated_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.field4 + info.field7  # Mapped blocks, and those in the heap.


def bytes_left_by_cancelled_awaits(parent, count):
    batcher = Batcher(1)

    async def cancel(count):
        for _ in range(count):
            task = asyncio.ensure_future(batcher)
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return allocated_bytes()

    async def main():
        before = await cancel(100)
        return await cancel(count) - before

    return asyncio.run(main())


def test_abandoned_awaits_hold_no_memory(start_child):
    assert start_child(bytes_left_by_cancelled_awaits, 3000).receive() < 3000 * 16


def test_a_loop_that_is_closed_during_an_await_is_let_go():
    batcher, loop = Batcher(1), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # It reports the pending task.
    asyncio.ensure_future(batcher, loop=loop)  # noqa: RUF006
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    closed = weakref.ref(loop)
    del loop
    gc.collect()
    assert closed() is None


def test_async_iteration_goes_on_after_a_wait_has_timed_out():
    batcher = Batcher(1)

    async def main():
        batches = aiter(batcher)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.001)
        batcher.stack(t(1))
        return await anext(batches)

    assert_same(run(main()), t([1]))
