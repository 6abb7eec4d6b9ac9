"""Whose call goes next: priorities, turns among callers, and large messages."""

import threading

import pytest
import torch
from support.links import transport_option
from support.processes import MIB
from support.relay import Relay
from support.service import Gate
from support.waiting import PATIENCE, eventually, in_background, is_blocked, results
from support.waiting import wait_until_queued as queued

import oxcart


@pytest.fixture(params=["plain", "batched", "waiting batches"])
def served(request, server, cleanup):
    """Defines "work", whose first call holds its worker. Gives the tags as they start."""
    order, opened = [], threading.Event()

    def work(tag):
        order.extend(tag if isinstance(tag, oxcart.Each) else [tag])
        assert opened.wait(PATIENCE)

    wait = 0.01 if request.param == "waiting batches" else None
    batch = None if request.param == "plain" else oxcart.Batching(2, values="each", max_wait=wait)
    server.define("work", work, batch=batch)
    cleanup.callback(opened.set)

    def run(submit_all):
        first = server.submit("server", "work", "first")
        eventually(lambda: order)
        futures = submit_all()
        queued(server, "work", len(futures))
        opened.set()
        results([first, *futures])
        return order[1:]

    return run


def test_higher_priorities_go_first_and_each_keeps_its_order(client, served):
    calls = [(0, "a"), (-5, "e"), (0, "b"), (7, "x"), (-5, "f"), (7, "y"), (1, "z")]

    def submit_all():
        return [client.remote("server", priority=p).work.submit(tag) for p, tag in calls]

    assert served(submit_all) == list("xyzabef")


def test_a_flooding_caller_takes_turns_with_a_newcomer(server, client, address, make_peer, served):
    newcomer = make_peer()
    newcomer.connect(address)

    def submit_all():
        flood = [client.submit("server", "work", "flood") for _ in range(500)]
        queued(server, "work", 500)
        return flood + [newcomer.submit("server", "work", "new") for _ in range(3)]

    assert served(submit_all)[:6] == ["flood", "new"] * 3


def test_priorities_hold_across_the_methods_of_an_actor(server, client, cleanup):
    class Actor(Gate):
        def other(self, tag):
            self.started.append(tag)

    actor = Actor()
    server.expose(actor)
    cleanup.callback(actor.open)
    futures = [client.submit("server", "hold", "first")]
    eventually(lambda: actor.started)
    futures += [client.submit("server", name, name) for name in ("other", "hold")]
    futures.append(client.remote("server", priority=1).hold.submit("urgent"))
    queued(server, "hold", 2)
    actor.open()
    results(futures)
    assert actor.started == ["first", "urgent", "other", "hold"]


def test_an_urgent_call_gets_credit_before_those_that_waited_longer(make_peer, address, gate):
    client = make_peer(limits=oxcart.Limits(max_queued_bytes=1))
    client.connect(address)
    client.submit("server", "hold", "first")
    calls = []
    for tag, priority in [("early", 0), ("late", 0), ("urgent", 1)]:
        calls.append(in_background(client.remote("server", priority=priority).hold, tag))
        assert is_blocked(calls[-1])
    gate.open()
    results(calls)
    assert gate.started == ["first", "urgent", "early", "late"]


@pytest.mark.parametrize("priority", [2**31, -(2**31) - 1, 0.5, "high"])
def test_a_bad_priority_is_named(client, priority):
    with pytest.raises((TypeError, ValueError), match="priority"):
        client.remote("server", priority=priority)


@pytest.fixture
def stalled(make_peer, cleanup, server, address):
    """A client whose link stands still, and the relay that lets it flow again."""
    relay = cleanup.enter_context(Relay(address))
    client = make_peer(transport="tcp")
    client.connect(relay.address)
    server.define("ping", lambda: None)
    client.call("server", "ping")
    relay.stall()
    return client, relay


@pytest.mark.parametrize("large", [torch.zeros(16 * MIB), bytes(64 * MIB)], ids=["tensor", "bytes"])
def test_a_small_call_passes_a_large_one_unless_it_must_follow_it(server, stalled, large):
    client, relay = stalled
    order = []
    for name in ("f", "g"):
        server.define(name, lambda tag, _=None: order.append(tag))
    futures = [
        client.submit("server", "f", "large", large),
        client.submit("server", "f", "follows"),
        client.submit("server", "g", "other function"),
        client.remote("server", priority=1).f.submit("other priority"),
    ]
    relay.flow()
    results(futures)
    assert order[2:] == ["large", "follows"]


def test_a_small_reply_passes_a_large_one(make_peer, transport):
    server = make_peer("server", limits=oxcart.Limits(max_shared_bytes=0))
    x = torch.zeros(64 * MIB)
    server.define("get", lambda large: x if large else None)
    client = make_peer(transport=transport_option(transport))
    client.connect(server.listen())
    order = []
    for large in (True, False):
        client.submit("server", "get", large).add_done_callback(
            lambda _, large=large: order.append(large)
        )
    eventually(lambda: len(order) == 2)
    assert order == [False, True]


def test_cancelling_a_call_in_transit_stops_its_transfer(server, stalled):
    client, relay = stalled
    server.define("f", lambda _: None)
    future = client.submit("server", "f", torch.zeros(64 * MIB))
    future.cancel()
    assert future.exception().may_have_run is False
    relay.flow()
    client.call("server", "f", None)
    assert server.stats()["functions"]["f"]["calls"] == 1
    assert server.stats()["bytes_received"] < 64 * MIB


@pytest.mark.parametrize("batch", [None, oxcart.Batching(1)], ids=["plain", "batched"])
def test_replies_that_a_caller_does_not_take_hold_back_only_its_calls(
    server, client, address, make_peer, cleanup, batch
):
    gate, reply = Gate(), torch.zeros(1, MIB, dtype=torch.uint8)
    cleanup.callback(gate.open)
    server.define("get", lambda x: gate.hold(int(x)) is None or reply, batch=batch)
    relay = cleanup.enter_context(Relay(address))
    slow = make_peer(transport="tcp", limits=oxcart.Limits(max_queued_bytes=4 * MIB))
    slow.connect(relay.address)
    futures = [slow.submit("server", "get", torch.tensor(index)) for index in range(100)]
    queued(server, "get", 99)
    relay.stall()
    gate.open()
    for _ in range(20):
        client.call("server", "get", torch.tensor(-1))
    assert [tag for tag in gate.started if tag >= 0] == [0, 1, 2, 3]
    relay.flow()
    assert len(results(futures)) == 100
    assert [tag for tag in gate.started if tag >= 0] == list(range(100))
