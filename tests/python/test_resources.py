"""Memory, descriptors and threads stay flat, and an idle peer rests."""

import asyncio
import gc
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.links import transport_option
from support.processes import (
    MIB,
    cpu_seconds,
    descriptor_count,
    resident_bytes,
    shared_mappings,
    thread_count,
)
from support.service import define_service
from support.waiting import PATIENCE, eventually, results

import oxcart


def handles(pid):
    return descriptor_count(pid), thread_count(pid), len(shared_mappings(pid))


def is_within(counts, limits):
    return all(count <= limit for count, limit in zip(counts, limits, strict=True))


def define_linear(peer):
    define_service(peer)
    with torch.no_grad():
        peer.define("linear", torch.nn.Linear(64, 64), batch=oxcart.Batching(16))


def exercise(server, rounds):
    """Makes 100 calls a round, ending in every way that a call can."""
    small, large = torch.ones(64), torch.ones(10_000)
    for step in range(rounds):
        futures = [server.linear.submit(small) for _ in range(50)]
        futures += [server.echo.submit({"step": step, "x": small}) for _ in range(40)]
        futures[0].add_done_callback(lambda future: future.result())
        for _ in range(2):
            server.echo(large)
            server.echo.submit(large).cancel()
            server.echo.submit(small)
        server.double_rows(torch.ones(40, 2))
        server.missing.submit().exception()
        server.fail.submit().exception()
        server.lock.submit().exception()
        results(futures)


def measure_growth(parent, address, transport, server_pid):
    """Runs in a process of its own, where nothing left by other tests can be freed meanwhile."""
    pids = os.getpid(), server_pid
    with oxcart.Peer(transport=transport_option(transport)) as client:
        client.connect(address)
        exercise(client.remote("server"), 300)
        before = [(resident_bytes(pid), handles(pid)) for pid in pids]
        exercise(client.remote("server"), 1000)
        return before, [(resident_bytes(pid), handles(pid)) for pid in pids]


def test_memory_and_handles_are_flat_over_many_calls(open_link, transport, start_child):
    link = open_link(define=define_linear)
    caller = start_child(measure_growth, link.address, transport, link.process.pid)
    for before, after in zip(*caller.receive(3 * PATIENCE), strict=True):
        assert after[0] - before[0] < 3 * MIB  # About 30 bytes a call.
        assert is_within(after[1], before[1])


def test_peers_that_come_and_go_leave_nothing_at_either_end(link, transport):
    def visit():
        with oxcart.Peer(transport=transport_option(transport)) as visitor:
            visitor.define("ping", lambda: None)
            visitor.connect(link.address)
            visitor.call("server", "echo", torch.ones(MIB))
            visitor.call("server", "call_back", "ping")

    visit()
    gc.collect()
    before = {pid: handles(pid) for pid in (os.getpid(), link.process.pid)}
    for _ in range(30):
        visit()
    eventually(lambda: all(is_within(handles(pid), before[pid]) for pid in before))


def use_and_close(_parent, transport):
    """Returns the handles of its process before and after, with every object still referenced."""

    def use():
        hub = oxcart.Peer("hub")
        peer = oxcart.Peer("peer", transport=transport)
        broker = oxcart.Broker(hub)
        hub.define("echo", lambda x: x)
        hub.define("nap", asyncio.sleep)
        hub.publish("weights", torch.ones(MIB))
        peer.connect(hub.listen())
        assert peer.call("hub", "echo", torch.ones(MIB)).all()
        assert hub.call("hub", "echo", torch.ones(MIB)).all()
        peer.call("hub", "nap", 0)
        subscriptions = [peer.subscribe("hub", "weights") for _ in range(2)]
        assert all(each.wait(timeout=PATIENCE)[1].all() for each in subscriptions)
        group = oxcart.Group(peer, "group", broker="hub")
        pending = peer.submit("hub", "nap", PATIENCE)
        pending.add_done_callback(lambda _: None)
        subscriptions[0].close()
        peer.close()
        hub.close()
        assert all(each.latest()[1].all() for each in subscriptions)
        return hub, peer, broker, subscriptions, group, pending

    def count():
        mappings = Path("/proc/self/maps").read_text().count("memfd:")
        return descriptor_count(os.getpid()), thread_count(os.getpid()), mappings

    torch.set_num_threads(1)
    gc.disable()
    oxcart.Peer().close()  # What a process has once: the log's thread, and libuv's pipe.
    before = count()
    kept = use()
    with suppress(AssertionError):
        eventually(lambda: count() == before)
    return before, count(), len(kept)


@pytest.mark.parametrize("option", ["auto", "tcp"])
def test_what_is_closed_holds_nothing_while_it_is_still_referenced(start_child, option):
    before, after, _ = start_child(use_and_close, option).receive(2 * PATIENCE)
    assert after == before


def test_a_tensor_that_outlives_its_link_holds_no_descriptor(make_peer):
    gc.collect()
    make_peer().close()
    before = descriptor_count(os.getpid())
    with make_peer("server") as server, make_peer() as client:
        server.define("echo", lambda x: x)
        client.connect(server.listen())
        kept = client.call("server", "echo", torch.ones(MIB)), client.allocate("server", MIB)
    eventually(lambda: descriptor_count(os.getpid()) <= before)
    assert kept[0].all()


def test_a_peer_that_is_dropped_without_close_lets_go_of_its_link(link, transport):
    peer = oxcart.Peer("dropped", transport=transport_option(transport))
    peer.connect(link.address)
    assert "dropped" in peer.call("server", "stats")["links"]
    del peer
    gc.collect()
    eventually(lambda: "dropped" not in link.server.stats()["links"])


def test_an_idle_peer_does_not_spin(link):
    link.server.double(torch.ones(2))
    link.occupy()
    pids = os.getpid(), link.process.pid
    before = sum(map(cpu_seconds, pids))
    time.sleep(1)
    assert sum(map(cpu_seconds, pids)) - before < 0.1
