"""What the reader of a stream gets, from a generator or from Steps."""

import asyncio
import itertools
import random
import signal
import time

import pytest
from support.links import listen_address, transport_between, transport_option
from support.processes import MIB
from support.relay import Relay
from support.state import (
    MAIN_STREAM_FORMS,
    STREAM_FORMS,
    WINDOW,
    Counter,
    count,
    define_both,
    indices,
)
from support.waiting import MOMENT, PATIENCE, eventually, in_background, in_threads, is_blocked

import oxcart


@pytest.fixture(params=MAIN_STREAM_FORMS)
def form(request):
    return request.param


@pytest.fixture
def counter(form, server, client):
    counter = Counter(server, form)
    yield counter
    counter.gate.open()


EVERY_FORM = pytest.mark.parametrize("form", STREAM_FORMS)


def take(stream, number):
    return indices(itertools.islice(stream, number))


@EVERY_FORM
def test_each_item_comes_once_and_in_order(counter, remote):
    limits = [1, 5, 2 * WINDOW + 1]
    streams = [count(remote, limit, limit) for limit in limits]
    assert isinstance(streams[0], oxcart.Stream)
    assert [indices(stream) for stream in streams] == [list(range(limit)) for limit in limits]
    assert [list(stream) for stream in streams] == [[], [], []]
    counter.wait_for_ends(*limits)
    assert [counter.stats[key] for key in ("calls", "items", "errors")] == [3, sum(limits), 0]


@pytest.mark.parametrize("form", ["plain workers", "async", "steps"])
def test_items_of_any_size_keep_their_order(server, make_peer, transport, socket_dir, form):
    Counter(server, form)
    client = make_peer(transport=transport_option(transport))
    client.connect(server.listen(listen_address(transport, socket_dir)))
    limits = {0: 200, 30_000: 50, 2 * MIB: 4}
    streams = [count(client.remote("server"), n, size, size=size) for size, n in limits.items()]
    got = in_threads(3, lambda index: indices(streams[index]))
    assert got == [list(range(limit)) for limit in limits.values()]
    assert transport_between(client, "server") == transport


@EVERY_FORM
def test_an_error_comes_once_after_the_items_before_it(counter, remote):
    stream, at_once = count(remote, fail_at=3), count(remote, tag="b", fail_at=0)
    counter.wait_for_ends("a", "b")
    assert take(stream, 3) == [0, 1, 2]
    for failed in (stream, at_once):
        with pytest.raises(oxcart.RemoteError, match="ValueError: refused"):
            next(failed)
        assert list(failed) == []


@pytest.mark.parametrize("form", ["plain", "async", "steps"])
def test_an_item_that_cannot_be_sent_ends_the_stream(counter, remote):
    stream = count(remote, unsendable_at=2)
    assert take(stream, 2) == [0, 1]
    with pytest.raises(oxcart.EncodeError, match="lock"):
        next(stream)
    counter.wait_for_ends("a")


@pytest.mark.parametrize("whose", ["server", "client"])
def test_an_item_past_either_ends_limit_ends_the_stream(make_peer, form, whose):
    limits = {"server": oxcart.Limits(), "client": oxcart.Limits()}
    limits[whose] = oxcart.Limits(max_message_bytes=10_000)
    server, client = (make_peer(name, limits=own) for name, own in limits.items())
    counter = Counter(server, form)
    client.connect(server.listen())
    with pytest.raises(oxcart.EncodeError, match="max_message_bytes"):
        next(count(client.remote("server"), size=20_000))
    counter.wait_for_ends("a")


@EVERY_FORM
def test_closing_leaving_and_dropping_each_cancel_the_call(counter, remote):
    closed, dropped = count(remote, tag="closed"), count(remote, tag="dropped")
    with count(remote, tag="left") as left:
        assert take(left, 2) == take(closed, 2) == take(dropped, 2) == [0, 1]
        eventually(lambda: counter.made["closed"] > WINDOW / 2)
        closed.close()
        closed.close()
        del dropped
    counter.wait_for_ends("closed", "dropped", "left")
    assert list(closed) == list(left) == []
    assert [counter.stats[key] for key in ("cancelled", "errors")] == [3, 0]


def test_closing_from_another_thread_ends_the_readers_wait(counter, remote):
    stream = count(remote, hold_at=1)
    reader = in_background(indices, stream)
    eventually(lambda: counter.gate.started)
    assert is_blocked(reader)
    stream.close()
    assert reader.result(PATIENCE) == [0]
    counter.gate.open()
    counter.wait_for_ends("a")


@EVERY_FORM
@pytest.mark.parametrize("who", ["client", "server"])
def test_closing_either_peer_cleans_up_and_never_looks_complete(counter, client, remote, who):
    paused, running = count(remote, tag="paused"), count(remote, tag="running")
    assert take(paused, 1) == [0]
    eventually(lambda: counter.made["paused"] > WINDOW / 2 and "running" in counter.made)
    reader = in_background(indices, running)
    (client if who == "client" else counter.peer).close()
    for read in (lambda: reader.result(PATIENCE), lambda: list(paused)):
        with pytest.raises(oxcart.Cancelled if who == "client" else oxcart.PeerLost):
            read()
    eventually(lambda: len(counter.ends) == 2)
    assert sorted(counter.ends) == ["paused", "running"]


def test_undefine_and_a_draining_close_let_a_stream_finish(counter, remote):
    stream = count(remote, 2 * WINDOW)
    next(stream)
    counter.peer.undefine("count")
    with pytest.raises(oxcart.NoSuchFunction):
        next(count(remote))
    closing = in_background(counter.peer.close, PATIENCE)
    assert is_blocked(closing)
    assert indices(stream) == list(range(1, 2 * WINDOW))
    closing.result(PATIENCE)
    assert counter.ends == ["a"]


def test_the_timeout_runs_only_while_the_reader_waits_and_cancels_the_call(counter, client):
    stream = count(client.remote("server", timeout=2 * MOMENT), hold_at=2)
    eventually(lambda: counter.gate.started)
    time.sleep(3 * MOMENT)
    assert take(stream, 2) == [0, 1]
    with pytest.raises(oxcart.Timeout) as caught:
        next(stream)
    assert caught.value.may_have_run
    counter.gate.open()
    counter.wait_for_ends("a")
    with pytest.raises(oxcart.Timeout):
        next(stream)


def test_a_stream_may_outlast_its_timeout(server, client):
    @server.define("drip")
    def drip():
        for index in range(30):
            time.sleep(0.025)
            yield index

    assert list(client.remote("server", timeout=0.5).drip.stream()) == list(range(30))


@pytest.mark.parametrize("to", ["nobody", "nobody-*"])
def test_a_stream_from_an_absent_peer_times_out(client, to):
    with pytest.raises(oxcart.Timeout, match="nobody") as caught:
        next(count(client.remote(to, timeout=0.01)))
    assert not caught.value.may_have_run


@EVERY_FORM
def test_a_lagging_reader_pauses_its_own_producer_and_no_other(counter, remote):
    small, large = count(remote, tag="small"), count(remote, tag="large", size=MIB)
    eventually(lambda: counter.made.get("small", 0) > WINDOW / 2 and counter.made.get("large") == 2)
    assert indices(count(remote, 2 * WINDOW, "other")) == list(range(2 * WINDOW))
    assert (counter.made["small"] <= WINDOW, counter.made["large"]) == (True, 2)
    assert take(small, 2 * WINDOW) == list(range(2 * WINDOW))
    assert take(large, 3) == [0, 1, 2]


def test_unread_items_of_many_streams_block_no_other_stream(make_peer, form):
    limits = oxcart.Limits(max_queued_bytes=MIB, max_shared_bytes=MIB)
    server, client = make_peer("server", limits=limits), make_peer()
    counter = Counter(server, form)
    client.connect(server.listen())
    unread = [count(client.remote("server"), tag=tag, size=MIB // 2) for tag in range(6)]
    eventually(lambda: sum(counter.made.values()) == 2 * len(unread))
    assert indices(count(client.remote("server"), 5, size=MIB // 2)) == list(range(5))


def test_threads_that_share_a_stream_get_each_item_once(counter, remote):
    stream = count(remote, 500)
    shares = in_threads(3, lambda _: indices(stream))
    assert sorted(itertools.chain(*shares)) == list(range(500))


def test_a_stream_outlives_cuts(server, address, make_peer, cleanup, form):
    counter, rng = Counter(server, form), random.Random(0)
    relay = cleanup.enter_context(Relay(address, lambda: rng.randrange(5000, 20_000)))
    client = make_peer(transport="tcp")
    client.connect(relay.address)
    streams = [count(client.remote("server"), 300, size, size=size) for size in (0, 200)]
    assert in_threads(2, lambda index: indices(streams[index])) == [list(range(300))] * 2
    assert relay.connections > 3
    counter.wait_for_ends(0, 200)


def test_a_killed_server_leaves_what_had_arrived_and_then_peer_lost(open_link):
    link = open_link(define=define_both)
    stream = count(link.server, hold_at=3)
    eventually(link.server.holding)
    link.process.signal(signal.SIGKILL)
    assert take(stream, 3) == [0, 1, 2]
    with pytest.raises(oxcart.PeerLost) as caught:
        next(stream)
    assert caught.value.may_have_run


def test_a_stream_on_a_glob_waits_for_a_match_and_stays_with_it(make_peer):
    client = make_peer()
    early = count(client.remote("model-*"), 2 * WINDOW, "early")
    counters = [Counter(make_peer(f"model-{index}")) for index in range(2)]
    for counter in counters:
        client.connect(counter.peer.listen())
        assert indices(count(client.remote(counter.peer.name), 1, "first")) == [0]
    later = [count(client.remote("model-*"), 2 * WINDOW, tag) for tag in range(4)]
    assert [indices(stream) for stream in (early, *later)] == [list(range(2 * WINDOW))] * 5
    assert sum(counter.stats["calls"] for counter in counters) == 7
    assert all(counter.stats["calls"] > 1 for counter in counters)


def test_a_peer_may_stream_from_itself(counter, server):
    assert indices(server.stream("server", "count", {"limit": 300, "tag": 0})) == list(range(300))


def test_async_for_reads_several_streams_and_gets_their_errors(counter, remote):
    async def read(stream):
        return indices([item async for item in stream])

    async def read_all():
        streams = count(remote, 200), count(remote, 3, "b"), count(remote, tag="c", fail_at=2)
        return await asyncio.gather(*map(read, streams), return_exceptions=True)

    long, short, error = asyncio.run(read_all())
    assert (long, short, error.type_name) == (list(range(200)), [0, 1, 2], "ValueError")


def test_cancelling_an_async_wait_takes_no_item_and_leaves_the_stream_open(counter, remote):
    stream = count(remote, 3, hold_at=1)

    async def read():
        first = await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        counter.gate.open()
        return [first, *[item async for item in stream]]

    assert indices(asyncio.run(read())) == [0, 1, 2]


@pytest.mark.parametrize("form", ["plain"])
def test_a_cancelled_async_wait_leaves_no_timeout_running(counter, client):
    stream = count(client.remote("server", timeout=2 * MOMENT), 2, hold_at=0)

    async def peek():
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        waiting.cancel()

    asyncio.run(peek())
    time.sleep(3 * MOMENT)
    counter.gate.open()
    assert indices(stream) == [0, 1]


@pytest.mark.parametrize("form", ["plain"])
def test_an_async_wait_times_out(counter, client):
    async def read():
        return await anext(count(client.remote("server", timeout=0.05), hold_at=0))

    with pytest.raises(oxcart.Timeout):
        asyncio.run(read())


@EVERY_FORM
def test_the_wrong_verb_is_an_error_that_names_the_right_one(counter, server, remote):
    server.define("plain", lambda: counter.ends.append("ran"))
    with pytest.raises(oxcart.Error, match=r"stream\(") as caught:
        remote.count({"limit": 1, "tag": "a"})
    assert not caught.value.may_have_run
    with pytest.raises(oxcart.Error, match=r"call\(") as caught:
        next(remote.plain.stream())
    assert not caught.value.may_have_run
    assert (counter.made, counter.ends) == ({}, [])


def test_stats_show_open_streams_and_their_outcomes(counter, client, remote):
    running = count(remote, tag="running")
    next(running)
    assert counter.stats["streams"] == 1
    list(count(remote, 3))
    with pytest.raises(oxcart.RemoteError):
        list(count(remote, tag="b", fail_at=1))
    running.close()
    counter.wait_for_ends("running", "a", "b")
    outgoing = client.stats()["outgoing"]["count"]
    assert [outgoing[key] for key in ("succeeded", "failed", "cancelled")] == [1, 1, 1]
    assert [counter.stats[key] for key in ("calls", "errors", "running", "queued")] == [3, 1, 0, 0]
