"""close(), with and without draining."""

import asyncio
import contextvars
import gc
import math
import queue
import time

import pytest
import torch
from support.compare import assert_same
from support.links import listen_address, transport_option
from support.processes import MIB
from support.waiting import (
    PATIENCE,
    PROMPT,
    eventually,
    in_background,
    in_threads,
    is_blocked,
    results,
    wait_until_queued,
)

import oxcart


@pytest.fixture
def address(server, transport, socket_dir):
    return server.listen(listen_address(transport, socket_dir))


@pytest.fixture
def client(make_peer, address, transport):
    peer = make_peer("client", transport=transport_option(transport))
    peer.connect(address)
    return peer


def submit_three(server, remote, gate, payload=None):
    futures = [remote.hold.submit([tag, payload]) for tag in range(3)]
    eventually(lambda: gate.started)
    wait_until_queued(server, "hold", 2)
    return futures


def test_closing_cancels_the_peers_own_calls(server, client, remote, gate):
    futures = submit_three(server, remote, gate)
    blocking = in_background(remote.hold)
    wait_until_queued(server, "hold", 3)
    client.close()
    assert {type(call.exception(PROMPT)) for call in [*futures, blocking]} == {oxcart.Cancelled}


def test_closing_fails_the_other_sides_calls_and_starts_no_more(server, remote, gate):
    futures = submit_three(server, remote, gate)
    closing = in_background(server.close)
    assert {type(future.exception(PROMPT)) for future in futures} == {oxcart.PeerLost}
    gate.open()
    closing.result(PROMPT)
    assert len(gate.started) == 1


def test_draining_lets_accepted_calls_finish_and_their_replies_leave(server, remote, gate):
    payload = torch.ones(4 * MIB)
    futures = submit_three(server, remote, gate, payload)
    closing = in_background(lambda: server.close(drain=PATIENCE))
    assert is_blocked(closing)
    gate.open()
    closing.result(PROMPT)
    assert_same(results(futures), [[tag, payload] for tag in range(3)])


def test_a_handler_may_call_its_own_peer_during_the_drain(server, remote, gate):
    server.define("inner", lambda: "inner")
    server.define("outer", lambda: gate.hold() or server.call("server", "inner"))
    future = remote.outer.submit()
    eventually(lambda: gate.started)
    closing = in_background(lambda: server.close(drain=PATIENCE))
    eventually(lambda: remote.inner.submit().exception())
    gate.open()
    assert future.result() == "inner"
    closing.result(PROMPT)


def test_draining_gives_up_at_its_deadline(server, remote, gate):
    futures = submit_three(server, remote, gate)
    start = time.monotonic()
    in_background(lambda: server.close(drain=0.2))
    assert {type(future.exception(PROMPT)) for future in futures} == {oxcart.PeerLost}
    assert time.monotonic() - start >= 0.2


def test_draining_runs_a_batch_that_would_never_fill(server, serve_model):
    model = serve_model(max_wait=math.inf)
    futures = [model.remote.submit(torch.tensor(value)) for value in range(3)]
    wait_until_queued(server, "model", 3)
    in_background(lambda: server.close(drain=PATIENCE)).result(PROMPT)
    assert results(futures) == [0, 1, 2]


def test_a_result_survives_the_closing_of_its_peer(client, remote, gate):
    gate.open()
    future = remote.hold.submit(torch.ones(MIB))
    eventually(future.done)
    client.close()
    assert_same(future.result(), torch.ones(MIB))


def test_closing_frees_the_address_and_the_name(server, address, remote, client, make_peer):
    server.define("generation", lambda: 1)
    assert remote.generation() == 1
    server.close()
    eventually(lambda: not client.stats()["links"])
    successor = make_peer("server")
    successor.define("generation", lambda: 2)
    successor.listen(address)
    assert remote.generation() == 2


def test_a_handler_may_close_its_own_peer(server, remote):
    returned = queue.SimpleQueue()
    server.define("quit", lambda: returned.put(server.close()))
    remote.quit.submit()
    assert returned.get(timeout=PROMPT) is None
    with pytest.raises(oxcart.Error, match="closed"):
        server.listen()


def test_a_callback_may_close_its_own_peer(client, remote, gate):
    returned = queue.SimpleQueue()
    remote.hold.submit().add_done_callback(lambda _: returned.put(client.close()))
    gate.open()
    assert returned.get(timeout=PROMPT) is None
    with pytest.raises(oxcart.Error, match="closed"):
        client.listen()


def test_closing_amid_traffic_ends_every_caller(server, client, remote):
    server.define("echo", lambda x: x)

    def call_until_closed():
        with pytest.raises(oxcart.Error):
            while True:
                assert remote.echo(1) == 1

    callers = [in_background(call_until_closed) for _ in range(4)]
    eventually(lambda: server.stats()["functions"]["echo"]["calls"] > 200)
    client.close()
    results(callers)


def test_a_remote_keeps_its_peer_open(server, address):
    server.define("echo", lambda x: x)
    peer = oxcart.Peer()
    peer.connect(address)
    remote = peer.remote("server")
    del peer
    gc.collect()
    assert remote.echo(1) == 1


def test_closing_is_idempotent_from_any_number_of_threads(server):
    server.listen()
    assert in_threads(4, lambda _: server.close()) == [None] * 4
    assert server.close(drain=1.0) is None


@pytest.mark.parametrize(
    "use",
    [
        lambda peer, _: peer.call("server", "f"),
        lambda peer, _: peer.submit("server", "f"),
        lambda peer, _: peer.define("f", lambda: None),
        lambda peer, _: peer.listen(),
        lambda peer, address: peer.connect(address),
    ],
    ids=["call", "submit", "define", "listen", "connect"],
)
def test_a_peer_cannot_be_used_after_its_with_block(use, dead_address):
    with oxcart.Peer() as peer:
        peer.listen()
    with pytest.raises(oxcart.Error, match="closed"):
        use(peer, dead_address())


def test_a_handler_that_drains_its_own_peer_is_answered(server, client, remote):
    server.define("shut_down", lambda: server.close(drain=PATIENCE) or "closing")
    assert remote.shut_down.submit().result(PROMPT) == "closing"
    eventually(lambda: not client.stats()["links"])


def test_a_drain_on_the_handlers_loop_lets_them_finish(server, client, remote):
    @server.define("shut_down")
    async def shut_down():
        # With no context, as for a signal handler or a task that a constructor has started.
        contextvars.Context().run(server.close, drain=PATIENCE)
        await asyncio.sleep(0)
        return "closing"

    assert remote.shut_down.submit().result(PROMPT) == "closing"
    eventually(lambda: not client.stats()["links"])
