"""A connection is cut, and both processes live on."""

import random

import pytest
import torch
from support.processes import MIB
from support.relay import Relay
from support.service import Gate
from support.waiting import PATIENCE, PROMPT, eventually, in_background, is_blocked, results

import oxcart


@pytest.fixture(params=[None, "a token for the tests"], ids=["plain", "tls"])
def token(request):
    return request.param


@pytest.fixture
def server(make_peer, token):
    peer = make_peer("server", transport="tcp", token=token)
    peer.define("echo", lambda x: x)
    return peer


@pytest.fixture
def relay(cleanup, address):
    return cleanup.enter_context(Relay(address))


@pytest.fixture
def client(make_peer, token, relay):
    peer = make_peer("client", transport="tcp", token=token)
    peer.connect(relay.address)
    assert peer.call("server", "echo", 1) == 1
    return peer


def resumes(client):
    eventually(lambda: client.stats()["links"])
    return client.stats()["links"]["server"]["resumes"]


def test_a_running_call_gets_its_result_and_does_not_run_again(client, remote, relay, gate):
    future = remote.hold.submit("once")
    eventually(lambda: gate.started)
    relay.cut()
    gate.open()
    assert future.result() == "once"
    assert remote.hold("next") == "next"
    assert gate.started == ["once", "next"]
    assert resumes(client) == 1


def test_cuts_at_random_bytes_lose_repeat_and_reorder_nothing(server, client, remote, relay):
    seen = []
    server.define("note", lambda number, data: seen.append(number) or data + 1)
    rng = random.Random(0)
    relay.budget = lambda: rng.randrange(100_000)
    relay.cut()
    inputs = [torch.arange(rng.choice([0, 10, 3000, 50_000])) + number for number in range(100)]
    outputs = results([remote.note.submit(*call) for call in enumerate(inputs)])
    relay.budget = None
    assert all(torch.equal(y, x + 1) for x, y in zip(inputs, outputs, strict=True))
    assert seen == list(range(100))
    assert resumes(client) > 50


def test_a_cut_in_the_first_handshake_loses_no_call(make_peer, cleanup, address, token):
    relay = cleanup.enter_context(Relay(address))
    for budget in range(0, 700 if token else 260, 3):
        cuts = iter([budget, budget])
        relay.budget = lambda cuts=cuts: next(cuts, 1 << 40)
        with make_peer(transport="tcp", token=token) as peer:
            future = peer.submit("server", "echo", budget)
            peer.connect(relay.address)
            assert future.result() == budget


def test_the_listeners_calls_resume_too(server, client, relay):
    gate = Gate()
    client.define("hold", gate.hold)
    future = server.submit("client", "hold", "back")
    eventually(lambda: gate.started)
    relay.cut()
    gate.open()
    assert future.result() == "back"


def test_a_callers_queue_waits_out_an_outage_after_a_cut(server, remote, relay, gate):
    futures = [remote.hold.submit(tag) for tag in range(3)]
    eventually(lambda: server.stats()["functions"]["hold"]["queued"] == 2)
    relay.stall()
    relay.cut()
    eventually(lambda: not server.stats()["links"])
    gate.open()
    waiting = in_background(results, futures)
    assert all(is_blocked(waiting) for _ in range(5))  # Longer than a killed peer gets.
    assert gate.started == [0]
    relay.flow()
    assert waiting.result(PATIENCE) == gate.started == [0, 1, 2]


def test_memory_that_a_blocking_call_lent_is_not_read_after_it_returns(server, client, relay):
    kept = []
    server.define("keep", kept.append)
    x = torch.ones(MIB // 16, dtype=torch.uint8)
    relay.stall()
    with pytest.raises(oxcart.Timeout):
        client.remote("server", timeout=0.2).keep(x)
    x.zero_()
    relay.cut()
    relay.flow()
    client.call("server", "keep", None)
    assert all(tensor is None or tensor.all() for tensor in kept)


def test_a_connection_that_goes_silent_is_replaced(make_peer, token, relay):
    client = make_peer(transport="tcp", token=token, limits=oxcart.Limits(dead_after=4))
    client.connect(relay.address)
    client.call("server", "echo", 0)
    relay.swallow()
    assert client.call("server", "echo", 1) == 1
    assert resumes(client) == 1


def test_a_resuming_handshake_that_stands_still_is_tried_again(server, client, remote, relay, gate):
    future = remote.hold.submit("kept")
    eventually(lambda: gate.started)
    relay.stall()
    relay.cut()
    eventually(lambda: relay.connections == 2)
    relay.swallow()
    relay.flow()
    gate.open()
    assert future.result() == "kept"


def test_a_deadline_holds_during_an_outage_and_names_it(server, client, remote, relay):
    relay.stall()
    relay.cut()
    eventually(lambda: not client.stats()["links"])
    error = client.remote("server", timeout=0.1).echo.submit(1).exception(PROMPT)
    assert type(error) is oxcart.Timeout
    assert "its link was cut" in str(error)
    assert error.may_have_run is False
    relay.flow()
    assert remote.echo(2) == 2
    assert server.stats()["functions"]["echo"]["calls"] == 2
