"""Refusing calls early, with max_queued."""

import asyncio
import math
import threading

import pytest
import torch
from support.service import Gate
from support.waiting import PATIENCE, eventually, in_background, in_threads, is_blocked, results
from support.waiting import wait_until_queued as queued

import oxcart
from oxcart.metrics import Collector


@pytest.fixture
def held(server, client):
    """A gate that is not yet served. It opens before the peers close."""
    gate = Gate()
    yield gate
    gate.open()


def define_kind(kind, server, remote, work, max_queued):
    """Serves `work(x)` as "f". Returns what starts a call, which returns what gives its result."""

    def each(x):
        return oxcart.Each(map(work, x))

    async def coroutine(x):
        return work(x)

    def generator(x):
        yield work(x)

    one_by_one = oxcart.Batching(1, values="each")
    steps = oxcart.Steps(each, lambda x: (x, x, [True] * len(x)))
    fn, options = {
        "plain": (work, {}),
        "batched": (each, {"batch": one_by_one}),
        "async": (coroutine, {}),
        "generator": (generator, {}),
        "steps": (steps, {"batch": one_by_one}),
        "state": (lambda state, x: (state, work(x)), {"state": oxcart.State(0)}),
    }[kind]
    server.define("f", max_queued=max_queued, **options)(fn)

    def start(x):
        if kind in ("generator", "steps"):
            stream = remote.f.stream(x)
            return lambda: next(iter(list(stream)))
        return (remote.f.open() if kind == "state" else remote.f).submit(x).result

    return start


KINDS = "plain", "batched", "async", "generator", "steps", "state"


@pytest.mark.parametrize("limit", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_calls_past_the_limit_are_refused_and_the_others_run(server, remote, held, kind, limit):
    start = define_kind(kind, server, remote, held.hold, limit)
    accepted = [start(0)]
    eventually(lambda: held.started)
    accepted += [start(x + 1) for x in range(limit)]
    with pytest.raises(oxcart.Overloaded, match=f"'f' on 'server'.*max_queued={limit}") as refusal:
        start(-1)()
    assert not refusal.value.may_have_run
    held.open()
    assert [result() for result in accepted] == list(range(limit + 1))
    assert start(9)() == 9
    assert held.started == [*range(limit + 1), 9]


@pytest.mark.parametrize("kind", KINDS)
def test_a_caller_that_waits_for_each_result_needs_no_queue(server, remote, kind):
    start = define_kind(kind, server, remote, lambda x: x, 0)
    assert [start(x)() for x in range(200)] == list(range(200))


def test_a_burst_fills_the_free_workers_before_the_queue(server, remote, held):
    server.define("f", held.hold, workers=3, max_queued=2)
    futures = [remote.f.submit(x) for x in range(8)]
    assert all(isinstance(future.exception(), oxcart.Overloaded) for future in futures[5:])
    held.open()
    assert results(futures[:5]) == list(range(5))


def test_as_many_callers_as_workers_are_never_refused(server, remote):
    server.define("f", lambda x: x, workers=3, max_queued=0)
    assert in_threads(3, lambda _: sum(map(remote.f, range(200)))) == [sum(range(200))] * 3


def test_async_calls_that_have_started_do_not_count(server, remote):
    started, opened = [], asyncio.Event()

    @server.define("f", max_queued=1)
    async def f(x):
        started.append(x)
        opened.set() if x == 4 else await opened.wait()
        return x

    futures = []
    for x in range(5):
        futures.append(remote.f.submit(x))
        eventually(lambda: len(started) == len(futures))
    assert results(futures) == list(range(5))


def test_refusals_are_counted_and_come_before_decoding(server, address, make_peer, held):
    caller = make_peer(allow_pickle=True)
    caller.connect(address)
    server.define("f", held.hold, batch=oxcart.Batching(1), max_queued=0)
    caller.submit("server", "f", torch.ones(1))
    eventually(lambda: held.started)
    assert isinstance(caller.submit("server", "f", unknown=1).exception(), oxcart.Overloaded)
    stats = server.stats()["functions"]["f"]
    assert (stats["calls"], stats["errors"], stats["refused"]) == (2, 1, 1)
    assert caller.stats()["outgoing"]["f"]["refused"] == 1
    samples = [sample for family in Collector(server).collect() for sample in family.samples]
    assert [s.value for s in samples if s.name == "oxcart_refused_calls_total"] == [1]


@pytest.mark.parametrize("limit", [1, 600])
def test_a_cancelled_call_makes_room_at_once(server, remote, held, limit):
    server.define("f", held.hold, max_queued=limit)
    futures = [remote.f.submit(x) for x in range(limit + 1)]
    queued(server, "f", limit)
    eventually(lambda: held.started)
    assert futures.pop().cancel()
    futures.append(remote.f.submit("next"))
    assert isinstance(remote.f.submit("extra").exception(), oxcart.Overloaded)
    held.open()
    assert results(futures) == [*range(limit), "next"]


def test_an_expired_call_makes_room(server, client, remote, held):
    server.define("f", held.hold, max_queued=1)
    remote.f.submit("first")
    eventually(lambda: held.started)
    with pytest.raises(oxcart.Timeout):
        client.remote("server", timeout=0.02).f("late")
    accepted = remote.f.submit("next")
    assert isinstance(remote.f.submit("extra").exception(), oxcart.Overloaded)
    held.open()
    assert accepted.result() == "next"


@pytest.mark.parametrize("limit", [0, 2])
def test_batches_that_must_be_full_fill_past_the_limit(server, remote, limit):
    batch = oxcart.Batching(4, max_wait=math.inf)
    server.define("f", lambda x: x * len(x), batch=batch, max_queued=limit)
    # Calls of different shapes share no batch, so nine of them wait and nothing can run.
    futures = {n: [remote.f.submit(torch.ones(n)) for _ in range(3)] for n in (1, 2, 3)}
    for n, waiting in futures.items():
        waiting.append(remote.f.submit(torch.ones(n)))
        assert [row.tolist() for row in results(waiting)] == [[4] * n] * 4


def test_streams_join_steps_while_there_are_rows_for_them(server, remote):
    endless = oxcart.Steps(lambda x: x, lambda x: (x, x, x < 0))
    server.define("f", endless, batch=oxcart.Batching(2), max_queued=0)
    streams = []
    for x in (1, 2):
        streams.append(remote.f.stream(torch.tensor(x)))
        assert next(streams[-1]) == x
    with pytest.raises(oxcart.Overloaded):
        next(remote.f.stream(torch.tensor(3)))
    streams[0].close()
    assert next(remote.f.stream(torch.tensor(4))) == 4


def test_an_actors_methods_share_the_limit(server, remote, held):
    class Actor:
        def slow(self):
            return held.hold("slow")

        def quick(self):
            return "quick"

        @oxcart.batched(oxcart.Batching(2))
        def rows(self, x):
            return x

    server.expose(Actor(), max_queued=2)
    futures = [remote.slow.submit()]
    eventually(lambda: held.started)
    futures += [remote.quick.submit(), remote.rows.submit(torch.tensor(3))]
    for method in remote.slow, remote.quick:
        assert isinstance(method.submit().exception(), oxcart.Overloaded)
    held.open()
    assert results(futures) == ["slow", "quick", 3]


def test_no_step_of_a_session_passes_a_refused_one(server, remote):
    gates = {"a": Gate(), "b": Gate()}

    @server.define("f", state=oxcart.State(""), max_queued=1)
    def append(text, letter):
        if letter in gates:
            gates[letter].hold()
        return text + letter, text + letter

    session = remote.f.open()
    a, b, c = map(session.submit, "abc")
    assert isinstance(c.exception(), oxcart.Overloaded)
    gates["a"].open()
    eventually(lambda: gates["b"].started)  # The queue has room again.
    with pytest.raises(oxcart.Overloaded, match="an earlier one of its session"):
        session("d")
    gates["b"].open()
    assert results([a, b]) == ["a", "ab"]
    assert [session("c"), session("d")] == ["abc", "abcd"]


def test_sessions_open_reset_and_close_while_the_queue_is_full(server, remote, held):
    ended = threading.Event()
    state = oxcart.State(0, on_close=lambda slots, reason: ended.set())
    server.define("f", lambda n, x: (n + 1, held.hold(x)), state=state, max_queued=0)
    busy = remote.f.open()
    running = busy.submit("first")
    eventually(lambda: held.started)
    with remote.f.open() as session:
        assert isinstance(session.submit("second").exception(), oxcart.Overloaded)
        session.reset()
    eventually(lambda: server.stats()["functions"]["f"]["sessions"] == 1)
    held.open()
    assert running.result() == "first" and ended.wait(PATIENCE)


def test_a_call_that_flow_control_holds_back_is_not_waiting_here(server, address, make_peer, held):
    caller = make_peer(limits=oxcart.Limits(max_queued_bytes=1 << 16))
    caller.connect(address)
    server.define("f", held.hold, max_queued=0)
    first = caller.submit("server", "f", 1, torch.zeros(1 << 16))
    second = in_background(caller.call, "server", "f", 2, torch.zeros(1 << 16))
    assert is_blocked(second)
    held.open()
    assert results([first, second]) == [1, 2]


def test_bad_limits_are_refused_and_an_endless_one_is_none(server, remote, held):
    with pytest.raises(ValueError, match="max_queued must be at least 0"):
        server.define("f", print, max_queued=-1)
    with pytest.raises(TypeError, match="max_queued must be an integer"):
        server.expose(held, max_queued="3")
    with pytest.raises(ValueError, match="a Replay takes no max_queued"):
        server.expose(oxcart.Replay(4), max_queued=1)
    server.define("f", abs, max_queued=math.inf)
    assert results([remote.f.submit(-x) for x in range(100)]) == list(range(100))
