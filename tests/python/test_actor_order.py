"""One caller's calls to one actor start in the order sent."""

import asyncio
import math
import random

import pytest
import torch
from support.links import listen_address, transport_option
from support.processes import MIB
from support.service import Gate
from support.waiting import PATIENCE, PROMPT, eventually, results, wait_until_queued

import oxcart


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def address(server, transport):
    return server.listen(listen_address(transport, None))


@pytest.fixture
def client(make_peer, address, transport):
    peer = make_peer("client", transport=transport_option(transport))
    peer.connect(address)
    return peer


class Log(Gate):
    def __init__(self):
        super().__init__()
        self.batches = []

    def plain(self, tag, load=None):
        self.started.append(int(tag))

    def large_reply(self, tag):
        self.started.append(int(tag))
        return torch.zeros(MIB, dtype=torch.uint8)

    @oxcart.batched(oxcart.Batching(4))
    def adaptive(self, tag, load=None):
        self._note(tag)

    @oxcart.batched(oxcart.Batching(4, max_wait=10 * PATIENCE))
    def patient(self, tag, load=None):
        self._note(tag)

    @oxcart.batched(oxcart.Batching(4, pad={"load": oxcart.Pad()}))
    def padded(self, tag, load):
        self._note(tag)

    @oxcart.batched(oxcart.Batching(2, mode="cat"))
    def rows(self, tag):
        self._note(tag)

    @oxcart.batched(oxcart.Batching(2, max_wait=math.inf))
    def pairs(self, tag):
        self._note(tag)

    def _note(self, tags):
        self.batches.append(tags.tolist())
        self.started += tags.tolist()


class AsyncLog(Log):
    async def awaiting(self, tag, load=None):
        self.started.append(int(tag))
        await asyncio.sleep(0.001)


def weights():
    return [torch.ones(2048) for _ in range(128)]


def tag(number):
    return torch.tensor(number)


@pytest.fixture
def log(server, client):
    log = Log()
    server.expose(log)
    yield log
    log.open()


def occupy(log, remote):
    remote.hold.submit("held")
    eventually(lambda: log.started)
    log.started.clear()


def test_a_small_call_does_not_pass_a_large_one(server, remote):
    class Model:
        def set_weights(self, weights, version):
            self._version = version

        def version(self):
            return self._version

    server.expose(Model())
    for version in range(20):
        remote.set_weights.submit(weights(), version)
        assert remote.version() == version


@pytest.mark.parametrize("kind", [Log, AsyncLog])
def test_calls_of_every_kind_and_size_start_in_order(server, remote, kind):
    log, choose = kind(), random.Random(0).choice
    server.expose(log)
    methods = ["plain", "adaptive", "patient", "padded", *["awaiting"] * (kind is AsyncLog)]
    loads = [torch.ones(1), torch.ones(2), torch.ones(300), torch.ones(MIB // 2)]
    futures = []
    for number in range(0, 150, 3):
        method = choose(methods)
        choices = loads if method == "padded" else [*loads, weights()]
        futures += [remote[method].submit(tag(number + i), choose(choices)) for i in range(3)]
    futures += [remote.rows.submit(torch.arange(150, 155)), remote.plain.submit(155)]
    results(futures)
    assert log.started == list(range(156))


def test_consecutive_calls_still_share_a_batch(log, server, remote):
    occupy(log, remote)
    futures = [remote.patient.submit(tag(number), weights()) for number in (0, 1)]
    futures.append(remote.plain.submit(2))
    futures += [remote.patient.submit(tag(number)) for number in (3, 4, 5, 6)]
    wait_until_queued(server, "patient", 6)
    log.open()
    results(futures)
    assert (log.started, log.batches) == (list(range(7)), [[0, 1], [3, 4, 5, 6]])


def test_another_callers_call_neither_waits_for_a_batch_nor_closes_it(
    log, server, remote, make_peer, address
):
    filling = remote.patient.submit(tag(0))
    wait_until_queued(server, "patient", 1)
    other = make_peer()
    other.connect(address)
    other.call("server", "plain", 1)
    assert (log.started, filling.done()) == ([1], False)


def test_a_call_that_needs_a_full_batch_waits_for_earlier_ones_but_holds_up_none(log, remote):
    futures = [remote.patient.submit(tag(0)), remote.pairs.submit(tag(1))]
    remote.plain(2)
    results([*futures, remote.pairs.submit(tag(3))])
    assert log.started == [0, 2, 1, 3]


def test_a_cancelled_call_holds_up_none_and_a_higher_priority_goes_first(
    log, server, client, remote
):
    occupy(log, remote)
    cancelled = [remote.patient.submit(tag(0)), remote.adaptive.submit(tag(1))]
    last = remote.plain.submit(2)
    client.remote("server", priority=1).plain.submit(3)
    wait_until_queued(server, "plain", 2)
    assert all(future.cancel() for future in cancelled)
    wait_until_queued(server, "adaptive", 0)
    log.open()
    last.result(PROMPT)
    assert log.started == [3, 2]


def test_calls_that_wait_for_their_replies_to_leave_are_not_passed(make_peer):
    options = {"transport": "tcp", "limits": oxcart.Limits(max_queued_bytes=MIB)}
    server, client, log = make_peer("server", **options), make_peer(**options), Log()
    server.expose(log)
    client.connect(server.listen())
    methods = ["large_reply"] * 7 + ["plain"]
    results([client.submit("server", methods[number % 8], number) for number in range(48)])
    assert log.started == list(range(48))
