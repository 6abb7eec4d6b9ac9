"""Calls that are cancelled or that outlive their deadline."""

import math
import time

import pytest
import torch
from support.compare import assert_same
from support.processes import MIB
from support.waiting import MOMENT, PATIENCE, PROMPT, eventually, results, wait_until_queued

import oxcart


def test_a_cancelled_call_never_starts(link):
    link.occupy()
    cancelled, last = link.server.hold.submit("cancelled"), link.server.hold.submit("last")
    assert cancelled.cancel()
    assert cancelled.done()
    link.server.release()  # Travels behind the cancellation.
    assert last.result() == "last"
    assert link.server.started() == ["first", "last"]
    with pytest.raises(oxcart.Cancelled):
        cancelled.result()


def test_a_running_call_that_is_cancelled_stays_cancelled(link):
    running = link.occupy()
    assert running.cancel()
    link.server.release()
    assert link.server.hold("next") == "next"
    assert type(running.exception()) is oxcart.Cancelled
    assert running.exception().may_have_run is True


def test_an_expired_call_never_starts(link):
    link.occupy()
    with pytest.raises(oxcart.Timeout):
        link.within(0.05).hold("expired")
    time.sleep(MOMENT)  # The server counts the deadline from the call's arrival.
    link.server.release()
    assert link.server.hold("last") == "last"
    assert link.server.started() == ["first", "last"]


def test_a_timeout_says_what_was_awaited_and_that_it_may_have_run(link):
    start = time.monotonic()
    with pytest.raises(oxcart.Timeout, match="hold") as error:
        link.within(0.2).hold()
    assert 0.2 <= time.monotonic() - start < PROMPT
    assert "server" in str(error.value)
    assert error.value.may_have_run is True


def test_a_late_reply_is_not_taken_for_another_calls(link):
    with pytest.raises(oxcart.Timeout):
        link.within(0.1).hold(torch.zeros(MIB))
    following = link.server.hold.submit("following")
    link.server.release()
    assert following.result() == "following"


def test_cancellations_that_race_replies_end_each_call_one_way(shared_link):
    for index in range(500):
        future = shared_link.server.echo.submit(index)
        time.sleep(index % 5 * 1e-5)
        if future.cancel():
            assert type(future.exception(0)) is oxcart.Cancelled
        else:
            assert future.result(0) == index


def test_a_finished_call_cannot_be_cancelled(gate, remote):
    gate.open()
    future = remote.hold.submit("tag")
    future.result()
    assert not future.cancel()
    assert future.result() == "tag"


def test_a_call_that_was_never_sent_cannot_have_run(client):
    future = client.submit("nobody", "f")
    assert future.cancel()
    assert future.exception().may_have_run is False
    with pytest.raises(oxcart.Timeout, match="nobody") as error:
        client.remote("nobody", timeout=0.05).f()
    assert error.value.may_have_run is False


def test_a_call_cancelled_before_there_is_a_link_is_never_sent(gate, address, make_peer):
    gate.open()
    client = make_peer()
    client.submit("server", "hold", "cancelled").cancel()
    client.connect(address)
    client.call("server", "hold", "last")
    assert gate.started == ["last"]


def test_a_call_expires_with_nobody_waiting_on_it(gate, client):
    future = client.remote("server", timeout=0.05).hold.submit()
    eventually(future.done)
    assert type(future.exception()) is oxcart.Timeout


def test_the_peers_timeout_is_the_default_deadline(gate, address, make_peer):
    client = make_peer(timeout=0.05)
    client.connect(address)
    patient = client.remote("server", timeout=math.inf).hold.submit("patient")
    assert type(client.submit("server", "hold").exception(PROMPT)) is oxcart.Timeout
    assert type(client.remote("server").hold.submit().exception(PROMPT)) is oxcart.Timeout
    gate.open()
    assert patient.result(PATIENCE) == "patient"


@pytest.mark.parametrize("ending", ["cancel", "expire"])
def test_a_withdrawn_call_leaves_the_batch_that_it_waited_in(server, client, serve_model, ending):
    model = serve_model(max_size=3, max_wait=math.inf)
    first = model.remote.submit(torch.tensor(1))
    wait_until_queued(server, "model", 1)
    if ending == "cancel":
        model.remote.submit(torch.tensor(-1)).cancel()
    else:
        client.remote("server", timeout=0.05).model.submit(torch.tensor(-1)).exception()
        time.sleep(MOMENT)
    rest = [model.remote.submit(torch.tensor(value)) for value in (2, 3)]
    assert results([first, *rest]) == [1, 2, 3]
    assert_same(model.batches, [torch.tensor([1, 2, 3])])


def queue_calls(parent, address):
    peer = oxcart.Peer()
    peer.connect(address)
    for _ in range(2000):
        peer.submit("server", "hold")
    parent.recv()


def test_a_killed_callers_long_queue_goes_while_the_worker_is_busy(
    server, address, remote, gate, start_child
):
    remote.hold.submit()
    eventually(lambda: gate.started)
    child = start_child(queue_calls, address)
    wait_until_queued(server, "hold", 2000)
    child.kill()
    wait_until_queued(server, "hold", 0)
