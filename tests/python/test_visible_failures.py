"""Calls that end badly are counted at both ends, and errors that reach nobody are logged."""

import asyncio
import math
import threading

import pytest
import torch
from prometheus_client import CollectorRegistry
from support.commands import run
from support.waiting import PATIENCE, eventually

import oxcart
from oxcart import _logs
from oxcart.metrics import Collector

BATCHED = pytest.mark.parametrize("batch", [None, oxcart.Batching(1)], ids=["plain", "batched"])


class Held:
    """Serves "f", which waits to be released and then does `finish`."""

    def __init__(self, server, cleanup, batch, finish=lambda x: x):
        self.server, self.started, self.released = server, threading.Event(), threading.Event()
        cleanup.callback(self.released.set)

        @server.define("f", batch=batch)
        def f(x):
            self.started.set()
            assert self.released.wait(PATIENCE)
            return finish(x)

    def counts(self):
        stats = self.server.stats()["functions"]["f"]
        return {
            key: stats[key] for key in ("errors", "refused", "expired", "cancelled") if stats[key]
        }


def outcomes(peer, function="f"):
    stats = dict(peer.stats()["outgoing"][function])
    del stats["latency_seconds"]
    return {key: count for key, count in stats.items() if count}


def divide_by_zero(x):
    return 1 // 0


@pytest.fixture
def errors(caplog):
    def so_far():
        _logs.flush()
        return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]

    return so_far


@BATCHED
def test_calls_that_expire_in_the_queue_are_counted_at_both_ends(
    server, client, remote, cleanup, batch, capsys, address
):
    held = Held(server, cleanup, batch)
    first = remote.f.submit(torch.ones(1))
    assert held.started.wait(PATIENCE)
    late = [client.remote("server", timeout=1).f.submit(torch.ones(1)) for _ in range(50)]
    assert {type(future.exception()) for future in late} == {oxcart.Timeout}
    held.released.set()
    first.result()
    eventually(lambda: held.counts() == {"expired": 50})
    assert outcomes(client) == {"succeeded": 1, "timed_out": 50}
    latency = client.stats()["outgoing"]["f"]["latency_seconds"]
    assert (latency["count"], latency["p50"] >= 1) == (51, True)

    registry = CollectorRegistry()
    registry.register(Collector(server, client))

    def metric(name, peer, **labels):
        return registry.get_sample_value(f"oxcart_{name}", {"peer": peer, "function": "f"} | labels)

    assert metric("expired_calls_total", "server") == 50
    assert metric("outgoing_calls_total", "client", outcome="timed_out") == 50
    assert metric("outgoing_duration_seconds_count", "client") == 51

    def row_below(title, address):
        lines = run(capsys, "top", address, "--interval", "0.05").out.splitlines()
        return lines[[line.startswith(title) for line in lines].index(True) + 1].split()

    assert row_below("NOT SERVED BY", address) == ["f", "0", "50", "0", "0"]
    assert row_below("CALLS TO", client.listen()) == ["f", "0", "0", "50", "0", "0", "0", "-"]


@BATCHED
def test_cancelled_calls_are_counted_whether_queued_or_running(
    server, client, remote, cleanup, batch, errors
):
    held = Held(server, cleanup, batch)
    server.define("ping", lambda: None)
    futures = [remote.f.submit(torch.ones(1)) for _ in range(3)]
    assert held.started.wait(PATIENCE)
    eventually(lambda: server.stats()["functions"]["f"]["queued"] == 2)
    assert all(future.cancel() for future in futures)
    remote.ping()
    held.released.set()
    eventually(lambda: held.counts() == {"cancelled": 3})
    assert outcomes(client) == {"cancelled": 3}
    del futures
    assert errors() == []


def test_refusals_and_failures_are_told_apart(server, client, remote):
    server.define("f", divide_by_zero, batch=oxcart.Batching(2, mode="cat"))
    rows, no_rows = torch.ones(1), torch.tensor(1.0)
    for future in (remote.f.submit(rows), remote.f.submit(no_rows), remote.absent.submit()):
        assert future.exception()
    stats = server.stats()
    assert (stats["functions"]["f"]["errors"], stats["functions"]["f"]["refused"]) == (2, 1)
    assert stats["calls_refused"] == 1
    assert (outcomes(client), outcomes(client, "absent")) == ({"failed": 2}, {"refused": 1})


def test_a_call_to_a_peer_that_closes_is_counted_as_lost(server, client, remote, cleanup):
    held = Held(server, cleanup, None)
    future = remote.f.submit(0)
    assert held.started.wait(PATIENCE)
    server.close()
    assert type(future.exception()) is oxcart.PeerLost
    assert outcomes(client) == {"lost": 1}


@BATCHED
def test_an_error_after_the_caller_gave_up_is_logged_with_its_traceback(
    server, remote, cleanup, batch, errors
):
    held = Held(server, cleanup, batch, divide_by_zero)
    server.define("ping", lambda: None)
    future = remote.f.submit(torch.ones(1))
    assert held.started.wait(PATIENCE)
    future.cancel()
    remote.ping()
    held.released.set()
    eventually(errors)
    (message,) = errors()
    assert message.startswith("server: 'f' failed after its caller 'client' had given up")
    assert "return 1 // 0" in message
    assert "ZeroDivisionError" in message
    assert held.counts() == {"errors": 1, "cancelled": 1}


def test_an_error_that_no_retry_raises_again_is_logged(server, remote, cleanup, errors):
    batch = oxcart.Batching(2, max_wait=math.inf, isolate_errors=True)
    held = Held(server, cleanup, batch, divide_by_zero)
    server.define("ping", lambda: None)
    futures = [remote.f.submit(torch.ones(1)) for _ in range(2)]
    assert held.started.wait(PATIENCE)
    for future in futures:
        future.cancel()
    remote.ping()
    held.released.set()
    eventually(errors)
    assert "ZeroDivisionError" in errors()[0]


def test_cancelling_an_async_handler_is_no_error(server, remote, errors):
    started = threading.Event()

    @server.define("f")
    async def f():
        started.set()
        await asyncio.Event().wait()

    future = remote.f.submit()
    assert started.wait(PATIENCE)
    future.cancel()
    eventually(lambda: server.stats()["functions"]["f"]["cancelled"] == 1)
    assert server.stats()["functions"]["f"]["errors"] == 0
    assert errors() == []


@pytest.mark.parametrize("dropped", ["at once", "when done", "after a wait"])
def test_the_error_of_a_future_that_nobody_reads_is_logged(server, remote, errors, dropped):
    server.define("f", divide_by_zero)
    future = remote.f.submit(0)
    if dropped == "when done":
        eventually(future.done)
    if dropped == "after a wait":
        assert oxcart.wait([future], return_when=oxcart.FIRST_EXCEPTION).done
    del future
    eventually(errors)
    (message,) = errors()
    assert message.startswith("client: a call of 'f' failed, and nobody read its future")
    assert "return 1 // 0" in message


def test_errors_that_are_read_are_not_logged(server, remote, errors):
    server.define("f", divide_by_zero)
    server.define("fine", lambda: None)
    remote.fine.submit()
    assert remote.f.submit(0).exception()
    with pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        remote.f(0)
    assert errors() == []


def test_a_flood_of_errors_is_logged_at_a_limited_rate(server, client, remote, errors):
    for index in range(20):
        server.define(f"f{index}", divide_by_zero)
    for index in range(400):
        remote[f"f{index % 20}"].submit(0)
    eventually(lambda: sum(s["failed"] for s in client.stats()["outgoing"].values()) == 400)
    periods = client.stats()["uptime_seconds"] // 10 + 1
    assert 5 <= len(errors()) <= 5 * periods
