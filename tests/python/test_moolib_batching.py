"""The moolib layer's Batcher, batched functions and queues."""

import asyncio

import pytest
import torch
from support.moolib import linked_pair
from support.waiting import PATIENCE, eventually, in_background, is_blocked

from oxcart import moolib


@pytest.fixture
def pair():
    return linked_pair()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def take(source):
    async def wait():
        return await source

    return run(wait())


def wait_until_queued(queue, count):
    eventually(lambda: len(queue._entries) == count)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stack_and_cat_equal_torchs(dim):
    items = [torch.randn(2, 3, 4) for _ in range(6)]
    stacker, catter = moolib.Batcher(6, dim=dim), moolib.Batcher(size=2, device="cpu", dim=dim)
    for item in items:
        assert stacker.empty()
        stacker.stack(item)
        catter.cat(item)
    assert stacker.get().equal(torch.stack(items, dim))
    expected = torch.cat(items, dim).split(2, dim)
    assert catter.size() == len(expected)
    assert all(catter.get().equal(batch) for batch in expected)


def test_the_first_item_fixes_structure_dtypes_and_other_leaves():
    batcher, source = moolib.Batcher(2), torch.tensor([1.0, 2.0])
    batcher.stack({"x": source, "tag": "first", "none": (), "more": [torch.tensor(1)]})
    source.zero_()
    later = {"more": [torch.tensor(2.0)], "none": (), "tag": [], "x": torch.tensor(7), "extra": 1}
    batcher.stack(later)
    batch = take(batcher)
    assert list(batch) == ["x", "tag", "none", "more"]
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[1, 2], [7, 7]], torch.float32)
    assert (batch["tag"], batch["none"], batch["more"][0].tolist()) == ("first", (), [1, 2])


def test_what_overflows_a_cat_is_the_first_item_of_the_next_batch():
    batcher = moolib.Batcher(2)
    batcher.cat((torch.tensor([1]), "a"))
    batcher.cat((torch.tensor([2.0, 3.5, 4.5]), "b"))
    batches = [batcher.get(), batcher.get()]
    assert [(x.tolist(), tag) for x, tag in batches] == [([1, 2], "a"), ([3.5, 4.5], "b")]


@pytest.mark.parametrize(
    ("method", "item", "error"),
    [
        ("stack", {"a": torch.ones(1, 2), "b": torch.ones(1)}, RuntimeError),
        ("cat", [torch.ones(1, 2), torch.ones(1)], RuntimeError),
        ("cat", {"a": torch.ones(1, 2), "b": torch.ones(())}, RuntimeError),
        ("cat", {"a": torch.ones(1, 2), "b": torch.ones(2)}, RuntimeError),
        ("cat", {"a": torch.ones(1, 3), "b": torch.ones(1)}, RuntimeError),
        ("cat", {"a": torch.ones(1, 2), "b": 1}, RuntimeError),
        ("cat", {"a": torch.ones(1, 2)}, KeyError),
    ],
)
def test_an_item_that_does_not_fit_raises_and_changes_nothing(method, item, error):
    batcher, good = moolib.Batcher(2), {"a": torch.zeros(1, 2), "b": torch.zeros(1)}
    batcher.cat(good)
    with pytest.raises(error):
        getattr(batcher, method)(item)
    batcher.cat(good)
    assert batcher.get()["a"].equal(torch.zeros(2, 2))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.int64, 2.75), (torch.uint8, -1), (torch.bool, 2), (torch.half, 1e6)]
)
def test_a_cast_that_would_truncate_or_overflow_is_refused(dtype, value):
    batcher = moolib.Batcher(2)
    batcher.stack(torch.tensor(0, dtype=dtype))
    with pytest.raises(RuntimeError, match="cannot hold"):
        batcher.stack(torch.tensor(value))
    batcher.stack(torch.tensor(1.0, dtype=torch.float64))
    assert batcher.get().tolist() == [0, 1]


def test_a_cast_that_would_wrap_around_is_refused():
    batcher = moolib.Batcher(2)
    batcher.stack(torch.tensor(0, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="cannot hold"):
        batcher.stack(torch.tensor(200, dtype=torch.uint8))


def test_a_batcher_checks_its_arguments():
    with pytest.raises(TypeError):
        moolib.Batcher(1, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="dim"):
        moolib.Batcher(1, dim=-1)
    with pytest.raises(RuntimeError, match="1 dimensions"):
        moolib.Batcher(1, dim=2).stack(torch.ones(3))


def test_get_waits_for_a_batch():
    batcher = moolib.Batcher(1)
    getting = in_background(batcher.get)
    assert is_blocked(getting)
    batcher.stack({"only": "plain values"})
    assert getting.result(PATIENCE) == {"only": "plain values"}


@pytest.mark.parametrize("form", ["define", "deferred", "queue"])
def test_fixed_batches_stack_tensors_and_take_the_rest_from_the_first_call(pair, form):
    def handle(tag, x):
        return {"seen": (tag, len(x)), "rows": [x * 2]}

    host, caller = pair
    if form == "define":
        host.define("f", handle, batch_size=3)
    elif form == "deferred":
        host.define_deferred("f", lambda reply, tag, x: reply(handle(tag, x)), batch_size=3)
    else:
        queue = host.define_queue("f", batch_size=3)
    futures = [caller.async_("host", "f", f"tag {i}", x=torch.tensor(i)) for i in range(3)]
    if form == "queue":
        reply, args, kwargs = take(queue)
        reply(handle(*args, **kwargs))
    expected = [{"seen": ("tag 0", 3), "rows": [2 * i]} for i in range(3)]
    assert [future.result() for future in futures] == expected


def test_a_call_that_does_not_fit_a_fixed_batch_fails_alone(pair):
    host, caller = pair
    host.define("f", lambda x: x.sum(1), batch_size=2)
    first, odd, last = [caller.async_("host", "f", torch.ones(size)) for size in (2, 3, 2)]
    with pytest.raises(RuntimeError, match="size"):
        odd.result()
    assert first.result() == last.result() == 2


def test_a_cancelled_waiter_swallows_no_item(pair):
    async def serve():
        waiters = [asyncio.ensure_future(queue) for _ in range(4)]
        await asyncio.sleep(0)
        waiters[0].cancel()
        await asyncio.sleep(0)
        futures = [caller.async_("host", "f", i) for i in range(2)]
        wait_until_queued(queue, 2)
        waiters[1].cancel()  # It has been woken for the first call.
        for waiter in waiters[2:]:
            reply, args, kwargs = await waiter
            reply((args, kwargs))
        return [await future for future in futures]

    host, caller = pair
    queue = host.define_queue("f", batch_size=None)
    assert run(serve()) == [((0,), {}), ((1,), {})]


def test_an_arrival_evicts_entries_older_than_the_timeout_at_definition(pair):
    host, caller = pair
    host.set_timeout(0)
    queue = host.define_queue("f")
    host.set_timeout(PATIENCE)
    old, new = caller.async_("host", "f", "old"), caller.async_("host", "f", "new")
    with pytest.raises(RuntimeError, match="timed out"):
        old.result()
    reply, args, _ = take(queue)
    reply(args)
    assert new.result() == ("new",)


def test_a_dynamic_batch_has_what_is_queued_and_echoes_each_callers_values(pair):
    host, caller = pair
    queue = host.define_queue("f", batch_size=3, dynamic_batching=True)
    infos = [{"index": [i, i + 1], "name": str(i)} for i in range(4)]
    infos[1] = dict(reversed(infos[1].items()))
    futures = [caller.async_("host", "f", torch.tensor(i), info=infos[i]) for i in range(4)]
    wait_until_queued(queue, 4)

    reply, (x,), kwargs = take(queue)
    assert kwargs == {"info": {"index": [(0, 1, 2), (1, 2, 3)], "name": ("0", "1", "2")}}
    reply((x, kwargs["info"], 5, ()))
    assert [future.result() for future in futures[:3]] == [(i, infos[i], 5, ()) for i in range(3)]

    reply, (x,), _ = take(queue)
    assert x.tolist() == [3]
    reply(None)
    assert futures[3].result() is None


def test_calls_of_other_shapes_get_a_dynamic_batch_of_their_own(pair):
    host, caller = pair
    queue = host.define_queue("f", batch_size=8, dynamic_batching=True)
    for size in 2, 2, 3:
        caller.async_("host", "f", torch.ones(size))
    wait_until_queued(queue, 3)
    assert [take(queue)[1][0].shape for _ in range(2)] == [(2, 2), (1, 3)]


@pytest.mark.parametrize("result", [torch.ones(3), torch.ones(()), (1, 2, 3)], ids=str)
def test_a_dynamic_reply_of_the_wrong_length_fails_on_both_sides(pair, result):
    host, caller = pair
    queue = host.define_queue("f", batch_size=8, dynamic_batching=True)
    futures = [caller.async_("host", "f") for _ in range(2)]
    wait_until_queued(queue, 2)
    for attempt in lambda: take(queue)[0](result), *(future.result for future in futures):
        with pytest.raises(RuntimeError, match="a batch of 2 calls"):
            attempt()
