"""What a session's calls and resets do, and in what order."""

import asyncio
import random

import pytest
import torch
from support.links import listen_address, transport_between, transport_option
from support.processes import MIB
from support.relay import Relay
from support.state import (
    FAIL,
    HOLD,
    MAIN_SESSION_FORMS,
    SESSION_FORMS,
    Mixer,
    call,
    serial,
    submit,
)
from support.waiting import eventually, in_threads, results

import oxcart


@pytest.fixture
def make_mixer(server, client, cleanup):
    def make(form="plain", **options):
        mixer = Mixer(server, form, **options)
        cleanup.callback(mixer.gate.open)
        return mixer

    return make


def pipeline(session, seed, calls, payloads):
    """Sends calls and resets without waiting for any result, and then checks them all."""
    rng, futures, expected, numbers = random.Random(seed), [], [], []
    for _ in range(calls):
        if rng.random() < 0.15:
            session.reset()
            numbers = []
        numbers.append(rng.randrange(1000))
        futures.append(submit(session, numbers[-1], rng.choice(payloads)))
        expected.append(serial(numbers)[-1])
    assert results(futures) == expected


@pytest.mark.parametrize("form", SESSION_FORMS)
def test_each_session_has_its_own_state_until_it_is_reset(make_mixer, remote, form):
    make_mixer(form)
    with remote.mix.open() as one, remote.mix.open() as other:
        assert [call(one, 1), call(one, 2)] == serial([1, 2])
        assert [call(other, 3)] == serial([3])
        one.reset()
        assert call(one, 4) == serial([4])[-1]
        assert call(other, 5) == serial([3, 5])[-1]
        assert (one.peer, one.rows) == ("server", 1)
        assert isinstance(one, oxcart.Session)


@pytest.mark.parametrize("form", SESSION_FORMS)
def test_pipelined_calls_and_resets_take_effect_in_order(make_mixer, remote, form):
    mixer = make_mixer(form)
    payloads = [torch.zeros(1)] * 8 + [torch.zeros(2), torch.zeros(MIB // 16)]
    in_threads(4, lambda seed: pipeline(remote.mix.open(), seed, 40, payloads))
    assert all(len(set(slots)) == len(slots) for slots in mixer.batches)
    assert sum(map(len, mixer.batches)) == 160


@pytest.mark.parametrize("form", ["plain workers", "batched workers", "async actor"])
def test_a_small_call_does_not_overtake_a_large_one(server, make_peer, transport, socket_dir, form):
    Mixer(server, form)
    client = make_peer(transport=transport_option(transport))
    client.connect(server.listen(listen_address(transport, socket_dir)))
    payloads = [torch.zeros(size) for size in (1, 1, 1, 20_000, MIB // 2)]
    in_threads(2, lambda seed: pipeline(client.remote("server").mix.open(), seed, 25, payloads))
    assert transport_between(client, "server") == transport


@pytest.mark.parametrize("form", ["plain", "batched workers"])
def test_order_holds_while_calls_wait_for_credit(make_peer, form):
    server = make_peer("server", limits=oxcart.Limits(max_queued_bytes=100_000))
    Mixer(server, form)
    client = make_peer()
    client.connect(server.listen())
    payloads = [torch.zeros(size) for size in (1, 1, 10_000, 50_000)]
    in_threads(3, lambda seed: pipeline(client.remote("server").mix.open(), seed, 40, payloads))


@pytest.mark.parametrize("form", ["plain", "batched workers"])
def test_a_session_outlives_cuts(server, address, make_peer, cleanup, form):
    mixer, rng = Mixer(server, form), random.Random(0)
    relay = cleanup.enter_context(Relay(address, lambda: rng.randrange(3000, 9000)))
    client = make_peer(transport="tcp")
    client.connect(relay.address)
    sessions = [client.remote("server").mix.open() for _ in range(2)]
    in_threads(2, lambda seed: pipeline(sessions[seed], seed, 60, [torch.zeros(50)]))
    assert (relay.connections > 3, mixer.ends) == (True, [])


@pytest.mark.parametrize("form", SESSION_FORMS)
def test_a_call_that_raises_leaves_the_state_though_it_wrote_to_it(make_mixer, remote, form):
    make_mixer(form)
    session = remote.mix.open()
    first, failed, last = (submit(session, number) for number in (1, FAIL, 2))
    assert failed.exception().type_name == "ValueError"
    assert results([first, last]) == serial([1, 2])


@pytest.mark.parametrize("form", MAIN_SESSION_FORMS)
def test_reset_and_close_do_not_wait_for_earlier_calls_which_still_run(make_mixer, remote, form):
    mixer = make_mixer(form)
    session = remote.mix.open()
    futures = [mixer.hold(session), submit(session, 1)]
    session.reset()
    futures.append(submit(session, 2))
    session.close()
    assert not any(future.done() for future in futures)
    assert mixer.ends == []
    mixer.gate.open()
    assert results(futures) == serial([HOLD, 1]) + serial([2])
    assert mixer.ends.reasons(1) == ["closed"]


@pytest.mark.parametrize("form", ["plain workers", "batched workers", "async", "async batched"])
def test_a_busy_session_holds_up_no_other(make_mixer, remote, form):
    mixer = make_mixer(form)
    busy, other = remote.mix.open(), remote.mix.open()
    futures = [mixer.hold(busy), *(submit(busy, number) for number in range(5))]
    assert [call(other, 1)] == serial([1])
    mixer.gate.open()
    assert results(futures) == serial([HOLD, *range(5)])


def test_the_calls_of_different_sessions_share_batches(make_mixer, remote):
    mixer = make_mixer("batched")
    held = mixer.hold(remote.mix.open())
    sessions = [remote.mix.open() for _ in range(3)]
    futures = [submit(session, number) for number in (1, 2) for session in sessions]
    eventually(lambda: mixer.stats["queued"] == 6)
    mixer.gate.open()
    assert results([held, *futures])[1:] == [result for result in serial([1, 2]) for _ in sessions]
    assert mixer.batches == [[0], [1, 2, 3], [1, 2, 3]]


def test_threads_may_share_a_session(server, remote):
    server.define("next", lambda n: (n + 1, n), state=oxcart.State(0), workers=3)
    session = remote.next.open()
    seen = in_threads(4, lambda _: [session() for _ in range(50)])
    assert all(own == sorted(own) for own in seen)
    assert sorted(n for own in seen for n in own) == list(range(200))


def test_a_sessions_future_can_be_awaited(make_mixer, remote):
    make_mixer("async")
    session = remote.mix.open()

    async def gather():
        return await asyncio.gather(*(submit(session, number) for number in range(5)))

    assert asyncio.run(gather()) == serial(range(5))


def test_a_peer_may_open_a_session_with_itself(make_mixer, server):
    mixer = make_mixer()
    with server.remote("server").mix.open() as session:
        assert [call(session, 1), call(session, 2)] == serial([1, 2])
    assert mixer.ends.reasons(1) == ["closed"]


def test_a_handler_that_waits_for_its_own_function_is_told(server, remote):
    def reenter(state):
        return state, server.remote("server").reenter.open()()

    server.define("reenter", reenter, state=oxcart.State(0))
    with pytest.raises(oxcart.RemoteError, match="deadlock"):
        remote.reenter.open()()


def test_on_a_glob_a_session_stays_with_its_replica(make_peer):
    client, mixers = make_peer(), {}
    for name in ("model-0", "model-1"):
        mixers[name] = Mixer(replica := make_peer(name))
        client.connect(replica.listen())
    client.members("model-*", at_least=2)
    sessions = [client.remote("model-*").mix.open() for _ in range(12)]
    assert {session.peer for session in sessions} == set(mixers)
    for session in sessions:
        assert results([submit(session, number) for number in range(5)]) == serial(range(5))

    mixers["model-0"].peer.close()
    for session in sessions:
        if session.peer == "model-0":
            with pytest.raises(oxcart.SessionLost):
                call(session, 5)
        else:
            assert call(session, 5) == serial(range(6))[-1]
    assert client.remote("model-*").mix.open().peer == "model-1"


def test_a_session_keeps_its_place_among_an_actors_other_calls(server, remote):
    order = []

    class Agent:
        @oxcart.batched(state=oxcart.State(0))
        def act(self, state, tag):
            order.append(tag)
            return state, None

        def note(self, tag):
            order.append(tag)

    server.expose(Agent())
    rng, targets = random.Random(0), [remote.act.open(), remote.act.open(), remote.note]
    results([rng.choice(targets).submit(tag) for tag in range(300)])
    assert order == list(range(300))


def test_a_spawned_actor_has_sessions_and_streams():
    class Agent:
        def __init__(self):
            steps = oxcart.Steps(lambda n: n, lambda n: (n - 1, n, n == 1))
            self.down = oxcart.batched(oxcart.Batching(4))(steps)

        @oxcart.batched(oxcart.Batching(4), state=oxcart.State(torch.zeros(2)))
        def add(self, total, x):
            return total + x, total + x

        def up(self, n):
            yield from range(n)

    assert Agent().add(1, 2) == (3, 3)
    with oxcart.spawn(Agent) as agent:
        session = agent.add.open()
        assert [session(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [2, 2]]
        assert list(agent.up.stream(3)) == [0, 1, 2]
        assert list(agent.down.stream(torch.tensor(3))) == [3, 2, 1]
    with pytest.raises(oxcart.Error):
        session(torch.ones(2))


@pytest.mark.parametrize("form", ["plain", "async batched actor"])
def test_a_call_without_a_session_names_open(make_mixer, remote, form):
    mixer = make_mixer(form)
    for attempt in (remote.mix, lambda x: next(remote.mix.stream(x))):
        with pytest.raises(oxcart.Error, match=r"open\(") as caught:
            attempt(torch.tensor(1))
        assert not caught.value.may_have_run
    assert mixer.batches == []


def test_open_on_another_kind_of_function_names_its_verb(server, remote):
    server.define("plain", lambda: 1)
    server.define("items", lambda: (yield))
    with pytest.raises(oxcart.Error, match=r"call\("):
        remote.plain.open()
    with pytest.raises(oxcart.Error, match=r"stream\("):
        remote.items.open()
    with pytest.raises(oxcart.NoSuchFunction, match="plain"):
        remote.plane.open()


def test_stats_count_sessions_and_their_calls(make_mixer, client, remote):
    mixer = make_mixer("batched")
    kept, closed = remote.mix.open(), remote.mix.open()
    call(kept, 1)
    kept.reset()
    assert submit(kept, FAIL).exception()
    closed.close()
    mixer.ends.reasons(1)
    stats = mixer.stats
    assert [stats[key] for key in ("sessions", "calls", "errors", "batches")] == [1, 2, 1, 2]
    assert stats["sessions_ended"] == {"closed": 1, "lost": 0, "idle": 0, "undefined": 0}
    eventually(lambda: client.stats()["outgoing"]["mix"]["succeeded"] == 5)
