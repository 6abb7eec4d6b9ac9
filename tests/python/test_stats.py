"""What stats() reports."""

import json
import math
import time

import pytest
import torch
from support.processes import MIB
from support.waiting import eventually, results, wait_until_queued


def test_a_new_peer_has_nothing_to_report(server):
    stats = server.stats()
    assert stats["name"] == "server"
    assert (stats["bytes_sent"], stats["bytes_received"]) == (0, 0)
    assert stats["links"] == stats["functions"] == {}


def test_bytes_are_counted_at_both_ends(link):
    link.server.keep(torch.zeros(3 * MIB, dtype=torch.uint8))
    link.server.full(MIB, 0)
    ours, theirs = link.client.stats(), link.server.stats()
    for stats in (ours, ours["links"]["server"]):
        assert (stats["bytes_sent"] // MIB, stats["bytes_received"] // MIB) == (3, 1)
    for stats in (theirs, theirs["links"][link.client.name]):
        assert (stats["bytes_sent"] // MIB, stats["bytes_received"] // MIB) == (1, 3)


def test_totals_outlast_a_link(server, client, remote, gate):
    gate.open()
    remote.hold(None, bytes(MIB))
    client.close()
    eventually(lambda: server.stats()["links"] == {})
    assert server.stats()["bytes_received"] > MIB


def test_calls_and_errors_are_counted_by_the_time_they_are_answered(server, remote):
    server.define("invert", lambda x: 1 / x)
    for x in (1, 0, 2, 0, 3):
        remote.invert.submit(x).exception()
    stats = server.stats()["functions"]["invert"]
    assert (stats["calls"], stats["errors"], stats["queued"]) == (5, 2, 0)


def test_waiting_and_running_are_timed(server, client, remote, gate):
    start = time.monotonic()
    futures = [remote.hold.submit() for _ in range(2)]
    eventually(lambda: gate.started)
    wait_until_queued(server, "hold", 1)
    assert client.stats()["links"]["server"]["calls_in_flight"] == 2
    time.sleep(0.1)
    gate.open()
    results(futures)
    stats = server.stats()["functions"]["hold"]
    for seconds in (stats["queue_seconds"], stats["run_seconds"]):
        assert 0.05 <= seconds["mean"] < seconds["max"] <= time.monotonic() - start
        assert seconds["max"] >= 0.1
    assert client.stats()["links"]["server"]["calls_in_flight"] == 0


def test_percentiles_follow_the_histogram_and_single_out_a_slow_call(server, remote):
    server.define("sleep", lambda seconds: time.sleep(seconds))
    for seconds in [0.0] * 18 + [0.01, 0.05]:
        remote.sleep(seconds)
    stats = server.stats()["functions"]["sleep"]
    for times in (stats["queue_seconds"], stats["run_seconds"]):
        bounds = [min(bound, times["max"]) for bound, n in times["histogram"] for _ in range(n)]
        assert len(bounds) == times["count"] == 20
        assert bounds == sorted(bounds)
        assert (times["p50"], times["p90"], times["p99"]) == (bounds[9], bounds[17], times["max"])
    assert stats["run_seconds"]["p99"] >= 0.05


def test_a_handler_counts_as_running_until_it_answers(server, remote, gate):
    start = time.monotonic()
    future = remote.hold.submit()
    eventually(lambda: gate.started)
    stats = server.stats()["functions"]["hold"]
    assert stats["running"] == 1
    assert 0 < stats["running_seconds"] <= time.monotonic() - start
    gate.open()
    future.result()
    stats = server.stats()["functions"]["hold"]
    assert (stats["running"], stats["running_seconds"]) == (0, 0)


def test_calls_are_counted_at_both_ends_of_their_link(server, client, remote):
    server.define("nothing", lambda: None)
    results([remote.nothing.submit() for _ in range(3)])
    ours, theirs = client.stats()["links"]["server"], server.stats()["links"]["client"]
    assert (ours["calls_sent"], ours["calls_received"]) == (3, 0)
    assert (theirs["calls_sent"], theirs["calls_received"]) == (0, 3)


def test_batch_sizes_are_counted_in_rows(serve_model):
    model = serve_model(max_size=4, mode="cat")
    for rows in (1, 4, 4, 3):
        model.remote(torch.zeros(rows))
    assert model.stats["calls"] == model.stats["batches"] == 4
    assert model.stats["batch_sizes"] == {1: 1, 3: 1, 4: 2}
    assert model.stats["mean_batch_size"] == 3


@pytest.mark.parametrize(
    ("reason", "max_wait", "calls"),
    [("full", math.inf, 4), ("max_wait", 0.01, 1), ("idle", None, 1)],
)
def test_stats_say_why_a_batch_closed(serve_model, reason, max_wait, calls):
    model = serve_model(max_size=4, max_wait=max_wait)
    results([model.remote.submit(torch.zeros(1)) for _ in range(calls)])
    none = {"full": 0, "max_cost": 0, "max_wait": 0, "idle": 0, "drain": 0}
    assert model.stats["closed_by"] == {**none, reason: 1}


def test_stats_can_be_logged_as_json(server, serve_model):
    server.define("unused", lambda: None)
    serve_model().remote(torch.zeros(1))
    logged = json.loads(json.dumps(server.stats(), allow_nan=False))
    assert set(logged["functions"]) == {"unused", "model"}
