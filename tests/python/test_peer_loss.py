"""The other process dies."""

import signal

import pytest
import torch
from support.compare import assert_same
from support.links import transport_between, transport_option
from support.processes import MIB
from support.service import Gate, serve
from support.waiting import PROMPT, eventually, in_background, wait_until_queued

import oxcart


def test_calls_in_flight_fail_promptly(link):
    running = link.occupy()
    queued = link.server.hold.submit("queued")
    blocking = in_background(link.server.hold, "blocking")
    wait_until_queued(link.server, "hold", 2)
    link.process.kill()
    for call in (running, queued, blocking):
        assert type(call.exception(PROMPT)) is oxcart.PeerLost
        assert "server" in str(call.exception())
    assert running.exception().may_have_run is True


def test_a_call_fails_promptly_when_the_server_dies_while_it_is_being_sent(open_link):
    link = open_link(limits=oxcart.Limits(max_shared_bytes=MIB))
    link.process.signal(signal.SIGSTOP)
    sending = in_background(link.server.echo, torch.ones(16 * MIB))
    eventually(lambda: link.client.stats()["links"]["server"]["calls_in_flight"])
    link.process.kill()
    assert type(sending.exception(PROMPT)) is oxcart.PeerLost


def test_deadlines_hold_while_the_server_is_stopped(open_link):
    link = open_link(limits=oxcart.Limits(max_shared_bytes=MIB))
    x = torch.ones(16 * MIB)
    link.process.signal(signal.SIGSTOP)
    with pytest.raises(oxcart.Timeout):
        link.within(0.2).keep(x)
    x.zero_()  # The abandoned call must not go on reading the caller's memory.
    link.process.signal(signal.SIGCONT)
    link.server.keep(None)
    assert all(kept is None or kept.all() for kept in link.server.kept())


def test_waiting_for_a_dead_server_has_a_deadline(link):
    link.process.kill()
    eventually(lambda: not link.client.stats()["links"])
    with pytest.raises(oxcart.Timeout) as error:
        link.within(0.3).echo()
    assert link.address in str(error.value)
    assert error.value.may_have_run is False


def test_a_restarted_server_gets_new_calls_but_not_the_lost_one(link, transport, start_child):
    tree = {"x": torch.ones(MIB)}
    link.server.echo(tree)  # The old link has seen this structure; the new one has not.
    lost = link.occupy()
    link.process.kill()
    assert type(lost.exception(PROMPT)) is oxcart.PeerLost

    waiting = link.server.echo.submit(tree)
    assert start_child(serve, link.address, {}).receive() == link.address
    assert_same(waiting.result(), tree)
    assert link.server.started() == []
    assert transport_between(link.client, "server") == transport


def submit_three(parent, address, transport):
    client = oxcart.Peer("doomed", transport=transport_option(transport))
    client.connect(address)
    futures = [client.submit("server", "hold", tag) for tag in range(3)]
    parent.recv()
    return futures


def test_the_queued_calls_of_a_dead_caller_are_dropped(link, transport, start_child):
    caller = start_child(submit_three, link.address, transport)
    eventually(lambda: link.server.started() == [0])
    wait_until_queued(link.server, "hold", 2)
    caller.kill()
    eventually(lambda: "doomed" not in link.server.stats()["links"])
    link.server.release()
    assert link.server.hold("last") == "last"
    assert link.server.started() == [0, "last"]


def test_the_death_of_one_server_leaves_calls_to_another_alone(link, make_peer, cleanup):
    survivor, gate = make_peer("survivor"), Gate()
    cleanup.callback(gate.open)
    survivor.define("hold", gate.hold)
    link.client.connect(survivor.listen())
    unharmed, lost = link.client.submit("survivor", "hold", "tag"), link.occupy()
    link.process.kill()
    assert type(lost.exception(PROMPT)) is oxcart.PeerLost
    gate.open()
    assert unharmed.result() == "tag"
