"""Prometheus metrics."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from support.commands import ODD_NAME, is_plain_text
from support.waiting import PATIENCE, eventually

import oxcart
from oxcart.metrics import Collector


def registry_of(*peers):
    registry = CollectorRegistry()
    registry.register(Collector(*peers))
    return registry


@pytest.fixture
def busy(server, remote):
    server.define("invert", lambda x: 1 / x)
    server.define("model", lambda x: x, batch=oxcart.Batching(4, mode="cat"))
    for x in (0, 1, 2):
        remote.invert.submit(x).exception()
    for rows in (4, 4, 3, 1):
        remote.model(torch.zeros(rows))
    server.define("add", lambda total, x: (total + x, x), state=oxcart.State(torch.zeros(())))
    server.define("count", lambda n: (yield from range(n)))
    server.define("endless", lambda: (yield from range(1 << 40)))
    list(remote.count.stream(5))
    server.publish("weights", 1)
    remote.add.open().close()
    eventually(lambda: server.stats()["functions"]["add"]["sessions"] == 0)
    with remote.add.open(), remote.add.open(), remote.endless.stream() as unread:
        next(unread)
        yield


def test_promtool_accepts_a_scrape_with_odd_names(
    busy, server, client, address, make_peer, cleanup
):
    odd = make_peer(ODD_NAME)
    odd.define(ODD_NAME, lambda: None)
    odd.connect(address)
    server.call(ODD_NAME, ODD_NAME)
    remotes = [server.remote(to, timeout=PATIENCE) for to in (ODD_NAME, ODD_NAME + "*", "c*")]
    http, _ = start_http_server(0, "127.0.0.1", registry_of(server, client, *remotes))
    cleanup.callback(http.server_close)
    cleanup.callback(http.shutdown)
    url = f"http://127.0.0.1:{http.server_port}/metrics"
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as response:
        scrape = response.read()
    assert is_plain_text(scrape.decode())
    assert rb'oxcart_calls_total{function="\\x9b2J' in scrape
    assert rb'oxcart_members{glob="\\x9b2J' in scrape

    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    promtool = shutil.which("promtool", path=folders)
    assert promtool, "promtool is missing; `make test-python` fetches it"
    check = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True)
    assert (check.returncode, check.stdout, check.stderr) == (0, b"", b"")


@pytest.mark.parametrize("to", [None, "server", "s*"])
def test_the_values_are_the_peers(busy, server, client, to):
    registry = registry_of(client.remote(to, timeout=PATIENCE) if to else server)

    def value(name, **labels):
        return registry.get_sample_value(f"oxcart_{name}", {"peer": "server", **labels})

    assert value("up") == 1
    assert value("calls_total", function="invert") == 3
    assert value("call_errors_total", function="invert") == 1
    assert value("queue_duration_seconds_count", function="model") == 4
    assert value("batches_total", function="model", closed_by="full") == 2
    assert value("batch_rows_sum", function="model") == 12
    buckets = [value("batch_rows_bucket", function="model", le=le) for le in ("1.0", "2.0", "4.0")]
    assert buckets == [1, 1, 4]
    assert value("link_received_calls_total", other_peer="client", transport="shm") >= 7
    assert value("open_sessions", function="add") == 2
    assert value("ended_sessions_total", function="add", reason="closed") == 1
    assert value("ended_sessions_total", function="add", reason="lost") == 0
    assert value("ended_sessions_total", function="invert", reason="closed") is None
    assert value("open_streams", function="endless") == 1
    assert value("stream_items_total", function="count") == 5
    assert value("topic_published_values_total", topic="weights") == 1


def test_a_peer_that_counts_no_sessions_or_streams_lacks_only_their_series(server, monkeypatch):
    server.define("f", lambda: None)
    stats = server.stats()
    monkeypatch.setattr(oxcart.Peer, "stats", lambda self: stats)

    def series():
        return {sample.name for metric in Collector(server).collect() for sample in metric.samples}

    full = series()
    for key in "sessions", "sessions_ended", "streams", "items":
        del stats["functions"]["f"][key]
    assert full - series() == {
        "oxcart_open_sessions",
        "oxcart_open_streams",
        "oxcart_stream_items_total",
    }


def test_a_run_lies_in_the_buckets_that_hold_its_time(server, remote):
    server.define("nothing", lambda: None)
    remote.nothing()
    took = server.stats()["functions"]["nothing"]["run_seconds"]["max"]
    (family,) = (m for m in Collector(server).collect() if m.name == "oxcart_run_duration_seconds")
    buckets = {float(s.labels["le"]): s.value for s in family.samples if "le" in s.labels}
    assert buckets == {bound: took <= bound for bound in buckets}
    assert {1e-5, 0.001, 0.25, 100, math.inf} < buckets.keys()


def test_a_peer_that_does_not_answer_is_down_and_hides_no_other(server):
    scrape = generate_latest(registry_of(server.remote("absent", timeout=0.01), server)).decode()
    assert [line for line in scrape.splitlines() if "absent" in line] == [
        'oxcart_up{peer="absent"} 0.0'
    ]
    assert 'oxcart_up{peer="server"} 1.0' in scrape


def test_a_closed_peer_is_down(server):
    registry = registry_of(server)
    assert registry.get_sample_value("oxcart_up", {"peer": "server"}) == 1
    server.close()
    assert registry.get_sample_value("oxcart_up", {"peer": "server"}) == 0
    assert registry.get_sample_value("oxcart_uptime_seconds", {"peer": "server"}) is None


def test_what_would_mix_series_up_is_refused(server, remote):
    with pytest.raises(ValueError, match="different names"):
        Collector(server, remote)
    with pytest.raises(ValueError, match="255 bytes"):
        Collector(server.remote("*" * 256))
    with pytest.raises(TypeError, match="not str"):
        Collector("server")
