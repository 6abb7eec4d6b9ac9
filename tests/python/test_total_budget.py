"""A peer holds only so much of all its callers' calls together."""

import math
import os
import threading

import pytest
import torch
from support.processes import MIB, resident_bytes
from support.waiting import MOMENT, PATIENCE, eventually, in_background, is_blocked, results

import oxcart

TOTAL_MIB = 16
PAYLOAD = torch.ones(MIB, dtype=torch.uint8)
PAST_THE_TOTAL = torch.ones((TOTAL_MIB + 1) * MIB, dtype=torch.uint8)


@pytest.fixture
def server(make_peer):
    peer = make_peer("server", limits=oxcart.Limits(max_total_queued_bytes=TOTAL_MIB * MIB))
    peer.define("size", len)
    return peer


@pytest.fixture
def new_caller(make_peer, address):
    def join(timeout=PATIENCE, **options):
        peer = make_peer(**options)
        peer.connect(address)
        peer.call("server", "size", "")
        return peer, peer.remote("server", timeout=timeout)

    return join


def queued(server):
    return server.stats()["functions"]["hold"]["queued"]


def occupy(gate, remote, payload):
    future = remote.hold.submit("first", payload)
    eventually(lambda: gate.started)
    return future


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_many_callers_of_a_stuck_function_wait_and_block_no_other(
    server, gate, remote, new_caller, transport
):
    callers = [new_caller(transport=transport)[1] for _ in range(24)]
    payload = PAST_THE_TOTAL[: 3 * MIB]
    before = resident_bytes(os.getpid())
    calls = [in_background(caller.hold, tag, payload) for tag, caller in enumerate(callers)]
    eventually(lambda: queued(server) >= 3)
    assert is_blocked(calls[-1])
    assert (queued(server) + 1) * 3 <= TOTAL_MIB
    # Shared memory counts at both of its ends, which are both here.
    assert resident_bytes(os.getpid()) - before < 3 * TOTAL_MIB * MIB

    assert remote.size(PAST_THE_TOTAL) == len(PAST_THE_TOTAL)
    assert callers[0].size(PAYLOAD) == MIB
    gate.open()
    assert results(calls) == list(range(24))


def test_a_call_that_finds_no_room_is_overloaded_and_holds_up_nobody(
    server, gate, remote, new_caller
):
    first = occupy(gate, remote, PAST_THE_TOTAL[: 4 * MIB])
    _, hurried = new_caller(timeout=5 * MOMENT)
    with pytest.raises(oxcart.Overloaded, match="max_total_queued_bytes") as raised:
        hurried.hold("refused", PAST_THE_TOTAL)
    assert not raised.value.may_have_run
    second = new_caller()[1].hold.submit("second", PAYLOAD)
    eventually(lambda: queued(server) == 1)
    gate.open()
    assert results([first, second]) == gate.started == ["first", "second"]


def test_one_caller_cannot_shut_out_the_rest(server, gate, remote, new_caller):
    flood = in_background(lambda: [remote.hold.submit("flood", PAYLOAD) for _ in range(40)])
    eventually(lambda: queued(server) >= TOTAL_MIB // 2 - 2)
    assert is_blocked(flood)
    other = new_caller()[1].hold.submit("other", PAYLOAD)
    eventually(lambda: queued(server) >= TOTAL_MIB // 2)
    gate.open()
    assert other.result() == "other"
    assert results(flood.result()) == ["flood"] * 40


def test_small_calls_never_wait(server, gate, remote, new_caller):
    occupy(gate, remote, PAST_THE_TOTAL)
    new_caller()[1].hold.submit("small", PAYLOAD[: 32 << 10])
    eventually(lambda: queued(server) == 1)


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_room_comes_back_from_a_caller_that_gives_up(server, gate, remote, new_caller, ending):
    occupy(gate, remote, None)
    peer, greedy = new_caller()
    future = greedy.hold.submit("greedy", PAST_THE_TOTAL)
    eventually(lambda: queued(server) == 1)
    waiting = in_background(remote.hold.submit, "waiting", PAYLOAD)
    future.cancel() if ending == "cancel" else peer.close()
    eventually(lambda: waiting.done() and server.stats()["links"]["client"]["calls_received"] == 2)


def test_a_handler_can_call_its_own_peer_while_the_budget_is_full(server, remote):
    server.define("outer", lambda x: server.call("server", "size", x))
    assert remote.outer(PAST_THE_TOTAL) == len(PAST_THE_TOTAL)


def test_workers_that_wait_for_each_other_all_get_a_call(server, new_caller):
    barrier = threading.Barrier(4, timeout=PATIENCE)
    server.define("meet", lambda _: barrier.wait(), workers=4)
    payload = PAST_THE_TOTAL[: TOTAL_MIB // 2 * MIB]
    calls = [in_background(new_caller()[1].meet, payload) for _ in range(4)]
    assert sorted(results(calls)) == [0, 1, 2, 3]


@pytest.mark.parametrize("is_method", [False, True])
def test_a_batch_that_waits_to_be_full_can_pass_the_budget(server, new_caller, is_method):
    batch = oxcart.Batching(4, max_wait=math.inf)

    class Model:
        @oxcart.batched(batch)
        def first(self, x):
            return x[:, 0]

        def other(self):
            pass

    if is_method:
        server.expose(Model())
    else:
        server.define("first", lambda x: x[:, 0], batch=batch)
    payload = PAST_THE_TOTAL[: TOTAL_MIB // 2 * MIB]
    calls = [in_background(new_caller()[1].first, payload) for _ in range(4)]
    assert results(calls) == [1] * 4


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_actor_keeps_its_order_while_the_budget_holds_calls_back(server, new_caller, transport):
    class Recorder:
        def __init__(self):
            self._tags = []

        def large(self, tag, payload):
            self._tags.append(tag)

        def small(self, tag):
            self._tags.append(tag)

        def tags(self):
            return self._tags

    server.expose(Recorder())
    _, remote = new_caller(transport=transport)
    in_pieces = list(PAYLOAD.split(8 << 10))
    for tag, payload in enumerate([PAST_THE_TOTAL, in_pieces, PAYLOAD] * 4):
        remote.large.submit(2 * tag, payload)
        remote.small.submit(2 * tag + 1)
    assert remote.tags() == list(range(24))
