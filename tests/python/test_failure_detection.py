"""Frozen peers are noticed, and busy ones are not taken for dead."""

import ctypes
import math
import signal
import time

import pytest
import torch
from support.links import transport_option
from support.processes import MIB
from support.service import define_service
from support.waiting import PROMPT, eventually

import oxcart

BRIEF = oxcart.Limits(dead_after=1.0)


def define_slow_service(peer):
    define_service(peer)
    peer.define("sleep", time.sleep)
    peer.define("ignore", lambda tree: None, batch=oxcart.Batching(2))
    peer.define("hold_the_gil", lambda seconds: ctypes.PyDLL(None).sleep(seconds))


def test_a_frozen_server_is_lost_and_comes_back_when_it_thaws(open_link):
    link = open_link(limits=BRIEF)
    lost = link.occupy()
    link.process.signal(signal.SIGSTOP)
    error = lost.exception(PROMPT)
    assert (type(error), error.may_have_run) == (oxcart.PeerLost, True)
    assert "dead_after, which is 1 s" in str(error)
    later = link.server.echo.submit(1)
    link.process.signal(signal.SIGCONT)
    assert later.result() == 1
    assert link.server.started() == ["first"]


@pytest.mark.parametrize("hurried", ["server", "client"])
def test_the_smaller_dead_after_of_the_two_ends_holds(open_link, make_peer, transport, hurried):
    patient = oxcart.Limits(dead_after=math.inf)
    link = open_link(limits=BRIEF if hurried == "server" else patient)
    limits = BRIEF if hurried == "client" else patient
    client = make_peer(transport=transport_option(transport), limits=limits)
    client.connect(link.address)
    future = client.submit("server", "hold")
    eventually(link.server.started)
    link.process.signal(signal.SIGSTOP)
    assert type(future.exception(PROMPT)) is oxcart.PeerLost


def test_a_freeze_shorter_than_dead_after_fails_nothing(link):
    future = link.occupy()
    link.process.signal(signal.SIGSTOP)
    time.sleep(1)  # Longer than a killed peer gets.
    link.process.signal(signal.SIGCONT)
    link.server.release()
    assert future.result() == "first"


def test_a_long_handler_and_a_held_gil_do_not_look_like_death(open_link):
    link = open_link(define=define_slow_service, limits=BRIEF)
    sleeping = link.server.sleep.submit(2)
    holding = link.server.hold_the_gil.submit(2)
    ctypes.PyDLL(None).sleep(2)
    assert (sleeping.result(), holding.result()) == (None, 0)


def test_large_transfers_do_not_look_like_death(open_link):
    link = open_link(limits=oxcart.Limits(dead_after=1.0, max_shared_bytes=0))
    waiting = link.occupy()
    x = torch.ones(256 * MIB, dtype=torch.uint8)
    end = time.monotonic() + 2
    while time.monotonic() < end:
        assert link.server.echo(x).shape == x.shape
    link.server.release()
    assert waiting.result() == "first"


def test_a_tree_that_is_slow_to_decode_does_not_look_like_death(open_link):
    link = open_link(define=define_slow_service, limits=BRIEF)
    assert link.server.ignore([[index] for index in range(2_000_000)]) is None


def serve_without_listening(parent, address, transport):
    peer = oxcart.Peer("outbound", transport=transport_option(transport))
    peer.define("hang", lambda: parent.send("started") or time.sleep(100))
    peer.connect(address)
    parent.recv()


def test_a_killed_client_is_noticed_by_a_peer_that_cannot_dial_it(
    make_peer, transport, start_child
):
    server = make_peer("server", limits=oxcart.Limits(dead_after=math.inf))
    child = start_child(serve_without_listening, server.listen(), transport)
    future = server.submit("outbound", "hang")
    assert child.receive() == "started"
    child.kill()
    assert type(future.exception(PROMPT)) is oxcart.PeerLost
    assert server.stats()["links"] == {}

    start_child(serve_without_listening, server.listen(), transport)
    eventually(lambda: server.stats()["links"])
    assert type(server.submit("outbound", "absent").exception()) is oxcart.NoSuchFunction


def call_across_a_freeze(parent):
    with oxcart.Peer("a", limits=BRIEF) as a, oxcart.Peer("b") as b:
        b.define("wait", lambda: parent.send("started") or parent.recv())
        a.connect(b.listen())
        return a.call("b", "wait")


def test_peers_that_were_frozen_together_do_not_blame_each_other(start_child):
    child = start_child(call_across_a_freeze)
    assert child.receive() == "started"
    child.signal(signal.SIGSTOP)
    time.sleep(2)
    child.signal(signal.SIGCONT)
    time.sleep(0.3)
    child.send("thawed")
    assert child.receive() == "thawed"
