"""How sessions end, and that a state is never silently new."""

import asyncio
import signal
import threading
import time

import pytest
import torch
from support.state import (
    HOLD,
    MAIN_SESSION_FORMS,
    Ends,
    Mixer,
    call,
    define_both,
    serial,
    submit,
)
from support.waiting import MOMENT, PATIENCE, PROMPT, eventually, in_threads, results

import oxcart


@pytest.fixture(params=MAIN_SESSION_FORMS)
def make_mixer(request, server, client, cleanup):
    def make(**options):
        mixer = Mixer(server, request.param, **options)
        cleanup.callback(mixer.gate.open)
        return mixer

    return make


def assert_lost(session):
    with pytest.raises(oxcart.SessionLost) as caught:
        call(session, 1)
    assert not caught.value.may_have_run


def test_closing_leaving_and_dropping_each_end_a_session_once(make_mixer, server, remote):
    mixer = make_mixer()
    closed, dropped = remote.mix.open(), remote.mix.open()
    with remote.mix.open() as left:
        closed.close()
        closed.close()
        last = submit(dropped, 1)
        del dropped
    assert [last.result()] == serial([1])
    for session in (closed, left):
        assert_lost(session)
        with pytest.raises(oxcart.SessionLost):
            session.reset()
    mixer.ends.reasons(3)
    server.close()
    assert sorted(mixer.ends) == [([slot], "closed") for slot in range(3)]


def test_the_sessions_of_a_lost_caller_end_and_no_others(make_mixer, remote, make_peer, address):
    mixer, kept, visitor = make_mixer(), remote.mix.open(), make_peer("visitor")
    visitor.connect(address)
    idle, busy = (visitor.remote("server").mix.open() for _ in range(2))
    mixer.hold(busy)
    submit(busy, 1)
    visitor.close()
    eventually(lambda: "visitor" not in mixer.peer.stats()["links"])
    mixer.gate.open()
    assert mixer.ends.reasons(2) == ["lost", "lost"]
    assert [call(kept, 1)] == serial([1])
    with pytest.raises(oxcart.Error):
        call(idle, 1)
    assert (len(mixer.ends), mixer.stats["sessions"]) == (2, 1)


def test_undefine_lets_accepted_calls_run_and_a_successor_knows_no_session(make_mixer, remote):
    mixer = make_mixer()
    session, unused = remote.mix.open(), remote.mix.open()
    futures = [mixer.hold(session), submit(session, 1)]
    eventually(lambda: mixer.stats["queued"] == 1)
    mixer.peer.undefine("mix")
    assert_lost(session)
    mixer.gate.open()
    assert results(futures) == serial([HOLD, 1])
    assert mixer.ends.reasons(2) == ["undefined"] * 2
    successor = make_mixer()
    assert_lost(unused)
    with pytest.raises(oxcart.SessionLost):
        unused.reset()
    mixer.peer.undefine("mix")
    mixer.peer.define("mix", lambda number: number)
    assert_lost(unused)
    assert (len(mixer.ends), successor.ends) == (2, [])


@pytest.mark.parametrize("drain", [0, PATIENCE])
def test_closing_the_server_ends_every_session(make_mixer, remote, drain):
    mixer = make_mixer()
    sessions = [remote.mix.open() for _ in range(3)]
    call(sessions[0], 1)
    start = time.monotonic()
    mixer.peer.close(drain)
    assert time.monotonic() - start < PROMPT, "an open session is nothing to wait for"
    assert mixer.ends.reasons(3) == ["undefined"] * 3
    with pytest.raises(oxcart.SessionLost):
        call(sessions[0], 1)


def test_an_idle_session_ends_but_not_while_a_call_runs(make_mixer, remote):
    mixer = make_mixer(idle=MOMENT)
    busy = remote.mix.open()
    futures = [mixer.hold(busy), submit(busy, 1)]
    time.sleep(1.5 * MOMENT)
    assert mixer.ends == []
    mixer.gate.open()
    assert results(futures) == serial([HOLD, 1])
    unused = remote.mix.open()
    assert mixer.ends.reasons(2) == ["idle"] * 2
    for session in (busy, unused):
        with pytest.raises(oxcart.SessionLost, match="idle"):
            call(session, 1)
        with pytest.raises(oxcart.SessionLost):
            session.reset()
        session.close()
    assert mixer.stats["sessions_ended"] == {"closed": 0, "lost": 0, "idle": 2, "undefined": 0}


def test_max_sessions_refuses_at_once_and_a_close_makes_room_at_once(make_mixer, remote):
    make_mixer(max_sessions=2)
    kept, session = remote.mix.open(), remote.mix.open()
    with pytest.raises(oxcart.Overloaded, match="max_sessions") as caught:
        remote.mix.open()
    assert not caught.value.may_have_run
    for number in range(30):
        session.close()
        session = remote.mix.open()
        assert [call(session, number)] == serial([number])
    assert [call(kept, 1)] == serial([1])


def test_a_slot_is_reused_only_after_on_close(server, remote):
    cache, clashes = {}, []

    def on_close(slots, reason):
        time.sleep(0.001)
        for slot in slots:
            del cache[slot]

    @server.define(
        "claim",
        batch=oxcart.Batching(8, mode="cat"),
        state=oxcart.State(0, on_close=on_close),
        workers=3,
    )
    def claim(state, owner):
        slots = oxcart.context().slots
        for slot, own in zip(slots, owner.tolist(), strict=True):
            if cache.setdefault(slot, own) != own:
                clashes.append(slot)
        return state, torch.tensor(slots)

    def churn(index):
        for turn in range(20):
            with remote.claim.open(rows=index + 1) as session:
                owner = torch.full((index + 1,), 100 * index + turn)
                slots = session(owner)
                session.reset()
                assert session(owner).equal(slots)
        return slots.max()

    assert max(in_threads(3, churn)) < 60  # Of 120 rows in all.
    eventually(lambda: not cache)
    assert clashes == []


@pytest.mark.parametrize("is_async", [False, True])
def test_on_close_runs_where_the_handler_does_and_its_error_is_logged(
    server, remote, caplog, is_async
):
    threads = []

    def on_close(slots, reason):
        threads.append((threading.get_ident(), torch.is_grad_enabled()))
        raise KeyError("no such cache")

    def plain(state):
        return state, threading.get_ident()

    async def awaiting(state):
        await asyncio.sleep(0)
        return plain(state)

    state = oxcart.State(0, max_sessions=1, on_close=on_close)
    server.define("where", awaiting if is_async else plain, state=state)
    thread = remote.where.open()()
    session = remote.where.open()
    assert (threads, session()) == ([(thread, False)], thread)
    eventually(lambda: "on_close" in caplog.text and "no such cache" in caplog.text)


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_a_call_that_may_have_run_unseen_loses_the_state_until_a_reset(make_mixer, client, how):
    mixer = make_mixer()
    session = client.remote("server", timeout=0.5 if how == "timeout" else None).mix.open()
    given_up = mixer.hold(session)
    if how == "cancel":
        behind = submit(session, 1)
        assert given_up.cancel()
    assert given_up.exception().may_have_run
    assert_lost(session)
    if how == "cancel":
        client.submit("server", "nothing").exception()  # The server has then seen the cancel.
    mixer.gate.open()
    if how == "cancel":
        assert isinstance(behind.exception(), oxcart.SessionLost)
    assert_lost(session)
    session.reset()
    assert [call(session, 2), call(session, 3)] == serial([2, 3])
    assert mixer.ends == []


def test_calls_behind_one_that_is_cancelled_in_the_queue_do_not_run_without_it(make_mixer, remote):
    mixer = make_mixer()
    session = remote.mix.open()
    first, cancelled, behind = mixer.hold(session), submit(session, 1), submit(session, 2)
    session.reset()
    after_reset = submit(session, 3)
    assert cancelled.cancel()
    remote.nothing.submit().exception()
    mixer.gate.open()
    assert [first.result()] == serial([HOLD])
    assert isinstance(behind.exception(), oxcart.SessionLost)
    assert [after_reset.result(), call(session, 4)] == serial([3, 4])


def test_a_reset_of_some_rows_does_not_clear_a_doubt(server, remote, gate):
    @server.define("add", batch=oxcart.Batching(4, mode="cat"), state=oxcart.State(0))
    def add(total, x):
        gate.hold()
        return total + x, total + x

    session = remote.add.open(rows=2)
    future = session.submit(torch.tensor([1, 1]))
    eventually(lambda: gate.started)
    future.cancel()
    gate.open()
    with pytest.raises(oxcart.SessionLost):
        session.reset([True, False])
    session.reset([True, True])
    assert session(torch.tensor([1, 2])).tolist() == [1, 2]


def test_giving_up_a_wait_for_a_result_leaves_no_doubt(make_mixer, remote):
    mixer = make_mixer()
    session = remote.mix.open()
    with pytest.raises(TimeoutError):
        mixer.hold(session).result(0.01)
    mixer.gate.open()
    assert call(session, 1) == serial([HOLD, 1])[-1]


def test_an_open_that_finds_no_peer_times_out(client):
    with pytest.raises(oxcart.Timeout, match="nobody"):
        client.remote("nobody", timeout=0.01).mix.open()
    with pytest.raises(oxcart.Timeout, match="nobody"):
        client.remote("nobody-*", timeout=0.01).mix.open()


def test_a_killed_server_loses_its_sessions_and_its_successor_does_not_get_them(
    open_link, make_peer
):
    link = open_link(define=define_both)
    busy, idle = link.server.mix.open(), link.server.mix.open()
    running = submit(busy, HOLD)
    eventually(link.server.holding)
    link.process.signal(signal.SIGKILL)
    error = running.exception(PROMPT)
    assert (type(error), error.may_have_run) == (oxcart.SessionLost, True)

    successor = Mixer(make_peer("server"))
    link.client.connect(successor.peer.listen())
    assert [call(link.server.mix.open(), 1)] == serial([1])
    for session in (busy, idle):
        assert_lost(session)
        with pytest.raises(oxcart.SessionLost):
            session.reset()
    assert len(successor.batches) == 1


def open_and_stay(parent, address, transport):
    peer = oxcart.Peer("visitor", transport=transport)
    peer.connect(address)
    sessions = [peer.remote("server").keep.open() for _ in range(50)]
    parent.send(len(sessions))
    parent.recv()


@pytest.mark.parametrize(
    ("transport", "number"), [("auto", signal.SIGKILL), ("tcp", signal.SIGSTOP)]
)
def test_a_killed_or_frozen_caller_frees_its_sessions(make_peer, start_child, transport, number):
    server, ends = make_peer("server", limits=oxcart.Limits(dead_after=1)), Ends()
    server.define("keep", lambda s: (s, 0), state=oxcart.State(0, max_sessions=50, on_close=ends))
    child = start_child(open_and_stay, server.listen(), transport)
    count = child.receive()
    child.signal(number)
    assert ends.reasons(count) == ["lost"] * count
    assert sorted(slot for (slot,), _ in ends) == list(range(count))
    assert server.remote("server").keep.open()() == 0
