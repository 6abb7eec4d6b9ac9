"""Sessions, generators and Steps with a device."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oxcart


def totals(remote, rounds=6, sessions=4):
    """Each session adds its own number again and again, and is reset half way."""

    def add(number):
        with remote.add.open() as session:
            futures = [session.submit(torch.tensor([number])) for _ in range(rounds)]
            session.reset()
            futures += [session.submit(torch.tensor([number])) for _ in range(rounds)]
            got = [future.result().unique().item() for future in futures]
        assert got == [10 + number * turn for turn in range(1, rounds + 1)] * 2

    with ThreadPoolExecutor(sessions) as pool:
        list(pool.map(add, range(1, sessions + 1)))


@pytest.mark.parametrize("form", ["plain", "workers", "async"])
@pytest.mark.parametrize("batch", [None, oxcart.Batching(4, sizes=(2, 4))], ids=["one", "batched"])
def test_a_state_is_on_the_functions_device(server, remote, device, batch, form):
    def add(total, x):
        assert total.device == x.device == device
        return total.add_(x), total

    async def awaiting(total, x):
        return add(total, x)

    server.define(
        "add",
        awaiting if form == "async" else add,
        batch=batch,
        state=oxcart.State(torch.full((300,), 10)),
        device=device,
        workers=2 if form == "workers" else 1,
    )
    totals(remote)


def test_a_state_follows_its_session_between_workers_devices(server, remote, device):
    devices = [torch.device("cpu"), device]
    devices += [torch.device("cuda", index) for index in range(1, torch.cuda.device_count())]
    batch, state = oxcart.Batching(2, device=devices), oxcart.State(torch.full((3,), 10))

    @server.define("add", batch=batch, state=state, workers=len(devices))
    def add(total, x):
        assert total.device == x.device
        return total + x, total + x

    totals(remote)


@pytest.mark.parametrize("kept_on", ["cpu", "device"])
def test_without_a_device_a_state_stays_where_its_initial_is(server, remote, device, kept_on):
    home = device if kept_on == "device" else torch.device("cpu")
    initial = torch.full((3,), 10, device=home)

    @server.define("add", batch=oxcart.Batching(4), state=oxcart.State(initial))
    def add(total, x):
        assert total.device == home
        total = total.to(device) + x.to(device)
        return total, total

    totals(remote)


def test_rows_on_dim_1_with_masks_and_a_reused_output(server, remote, device, keep_busy):
    initial, output = torch.arange(6).view(2, 3), torch.zeros(2, 3, 3, device=device).long()
    batch = oxcart.Batching(3, mode="cat", max_wait=math.inf, device=device)

    @server.define("add", batch=batch, state=oxcart.State(initial, dim=1))
    def add(total, x):
        keep_busy()
        output.copy_(total + x[:, None])
        return output, output.transpose(0, 1)

    pair, single, futures = remote.add.open(rows=2), remote.add.open(), []
    for _ in range(3):
        futures = [pair.submit(torch.tensor([10, 20])), single.submit(torch.tensor([30]))]
        pair.reset([True, False])
    got = torch.cat([future.result() for future in futures])
    assert got.equal(initial + torch.tensor([10, 60, 90]).view(3, 1, 1))


def test_a_state_that_does_not_fit_changes_nothing(server, remote, device):
    @server.define("add", batch=oxcart.Batching(2, device=device), state=oxcart.State({"h": 0}))
    def add(state, x):
        return {"h": state["h"] + x}, state["h"] + x

    session = remote.add.open()
    assert session(torch.tensor(1)) == 1
    with pytest.raises(oxcart.BatchError, match="'h'"):
        session(torch.tensor(0.5))
    assert session(torch.tensor(1)) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_steps_keep_their_state_on_the_device(server, remote, device, is_async):
    def start(limit):
        return {"at": torch.zeros_like(limit), "limit": limit}

    def step(state):
        assert state["at"].device == state["limit"].device == device
        at = state["at"] + 1
        return {**state, "at": at}, at, at >= state["limit"]

    async def awaiting(state):
        return step(state)

    steps = oxcart.Steps(start, awaiting if is_async else step)
    server.define("count", steps, batch=oxcart.Batching(3, device=device))
    limits = [5, 1, 9, 3, 7]
    streams = [remote.count.stream(torch.tensor(limit)) for limit in limits]
    got = [torch.stack(list(stream)) for stream in streams]
    assert all(items.equal(torch.arange(1, n + 1)) for items, n in zip(got, limits, strict=True))


@pytest.mark.parametrize("form", ["plain", "workers", "async"])
def test_an_item_is_captured_behind_its_generators_work(server, remote, device, keep_busy, form):
    def plain(x):
        assert x.device == device
        keep_busy()
        for _ in range(5):
            yield x.add_(1)

    async def awaiting(x):
        for item in plain(x):
            yield item

    workers = 2 if form == "workers" else 1
    server.define("up", awaiting if form == "async" else plain, device=device, workers=workers)
    streams = [remote.up.stream(torch.full((1000,), first)) for first in (0, 10, 20)]
    got = [[item.unique().item() for item in stream] for stream in streams]
    assert got == [list(range(first + 1, first + 6)) for first in (0, 10, 20)]


def test_a_generator_keeps_its_cuda_stream_across_yields(server, remote, cuda):
    @server.define("look", device=cuda)
    def look():
        with torch.cuda.stream(own := torch.cuda.Stream()):
            for _ in range(20):
                yield torch.cuda.current_stream() == own

    assert [all(stream) for stream in [remote.look.stream() for _ in range(3)]] == [True] * 3
