"""A sender that outruns its receiver is held back."""

import os
import time

import pytest
import torch
from support.compare import assert_same
from support.processes import MIB, resident_bytes
from support.service import Gate
from support.waiting import MOMENT, eventually, in_background, is_blocked, results

import oxcart

LIMIT_MIB = 8
LIMITS = oxcart.Limits(max_queued_bytes=LIMIT_MIB * MIB)
PAYLOAD = torch.ones(MIB, dtype=torch.uint8)
ALL_CREDIT = torch.ones(LIMIT_MIB * MIB, dtype=torch.uint8)


@pytest.fixture
def link(open_link):
    return open_link(limits=LIMITS)


class Flood:
    """Submits 1 MiB calls to "hold" from another thread, and waits until it is held back."""

    def __init__(self, remote, count):
        self.futures = []
        self.sender = in_background(self._send, remote, count)
        eventually(lambda: len(self.futures) >= LIMIT_MIB - 1)
        assert is_blocked(self.sender)

    def _send(self, remote, count):
        for tag in range(count):
            self.futures.append(remote.hold.submit(tag, PAYLOAD))

    def finish(self):
        self.sender.result()
        return results(self.futures)


def test_submit_waits_at_the_limit_and_resumes_in_order(link):
    flood = Flood(link.server, 40)
    assert len(flood.futures) <= LIMIT_MIB + 2
    link.server.release()
    assert flood.finish() == list(range(40))
    assert link.server.started() == list(range(40))


def test_memory_is_bounded_at_both_ends(link):
    pids = os.getpid(), link.process.pid
    before = [resident_bytes(pid) for pid in pids]

    def growth():
        return max(resident_bytes(pid) - start for pid, start in zip(pids, before, strict=True))

    flood = Flood(link.server, 400)
    assert growth() < 6 * LIMIT_MIB * MIB
    link.server.release()
    flood.finish()
    assert growth() < 6 * LIMIT_MIB * MIB


def test_submit_raises_overloaded_at_the_deadline(link):
    flood = Flood(link.server, 20)
    start = time.monotonic()
    with pytest.raises(oxcart.Overloaded, match="hold"):
        link.within(MOMENT).hold.submit("refused", ALL_CREDIT)
    assert time.monotonic() - start >= MOMENT
    link.server.release()
    flood.finish()
    assert "refused" not in link.server.started()


def test_a_full_function_blocks_no_other(link):
    flood = Flood(link.server, 20)
    for _ in range(2 * LIMIT_MIB):
        assert_same(link.server.echo(PAYLOAD), PAYLOAD)
    assert not flood.sender.done()


def test_a_full_link_blocks_no_other(link, make_peer):
    flood = Flood(link.server, 20)
    other = make_peer()
    other.connect(link.address)
    other.call("server", "echo")
    future = other.submit("server", "hold", "other", PAYLOAD)
    assert not flood.sender.done()
    link.server.release()
    assert future.result() == "other"


def test_unread_results_hold_no_credit(link):
    unread = [link.server.echo.submit(PAYLOAD) for _ in range(5 * LIMIT_MIB)]
    assert_same(results(unread), [PAYLOAD] * len(unread))


def test_a_call_larger_than_the_limit_still_goes_through(link):
    large = torch.ones(LIMIT_MIB * MIB)
    assert_same(results([link.server.echo.submit(large) for _ in range(2)]), [large] * 2)


@pytest.mark.parametrize("function", ["fail", "missing"])
def test_failed_calls_return_their_credit(link, function):
    futures = [link.server[function].submit(PAYLOAD) for _ in range(3 * LIMIT_MIB)]
    expected = oxcart.RemoteError if function == "fail" else oxcart.NoSuchFunction
    assert {type(future.exception()) for future in futures} == {expected}


def test_cancelled_calls_return_their_credit(link):
    link.occupy()
    for _ in range(3 * LIMIT_MIB):
        assert link.server.hold.submit("cancelled", PAYLOAD).cancel()
    link.server.release()
    assert link.server.hold("last", ALL_CREDIT) == "last"


def test_a_waiting_sender_is_woken_by_close(link):
    flood = Flood(link.server, 20)
    link.client.close()
    assert isinstance(flood.sender.exception(), oxcart.Error)


@pytest.mark.parametrize("limited", ["server", "client"])
def test_the_smaller_limit_of_the_two_ends_holds(make_peer, cleanup, limited):
    server, client = (
        make_peer(name, limits=LIMITS if name == limited else oxcart.Limits())
        for name in ("server", "client")
    )
    gate = Gate()
    cleanup.callback(gate.open)
    server.define("hold", gate.hold)
    server.define("ping", lambda: None)
    client.connect(server.listen())
    client.call("server", "ping")
    flood = Flood(client.remote("server"), 40)
    assert len(flood.futures) <= LIMIT_MIB + 2
    gate.open()
    assert flood.finish() == list(range(40))


def test_calls_to_a_peer_that_is_not_there_yet_are_bounded_too(make_peer):
    flood = Flood(make_peer(limits=LIMITS).remote("nobody"), 40)
    assert len(flood.futures) <= LIMIT_MIB + 2
