"""Futures: reading, waiting and callbacks."""

import queue
import threading
from datetime import timedelta

import pytest
import torch
from support.compare import assert_same
from support.waiting import PATIENCE, eventually, in_background, is_blocked, results

import oxcart


def test_a_future_is_done_once_its_call_has_finished(gate, remote):
    future = remote.hold.submit("tag")
    eventually(lambda: gate.started)
    assert isinstance(future, oxcart.Future)
    assert not future.done()
    gate.open()
    eventually(future.done)  # Nobody waits on it, so the peer must notice the reply by itself.
    assert future.result(0) == "tag"
    assert future.exception(0) is None


def test_a_result_can_be_read_any_number_of_times(gate, remote):
    gate.open()
    future = remote.hold.submit({"x": torch.ones(10_000)})
    for _ in range(3):
        assert_same(future.result(), {"x": torch.ones(10_000)})


def test_an_error_can_be_read_any_number_of_times(server, remote):
    server.define("divide", lambda: 1 / 0)
    future = remote.divide.submit()
    for _ in range(3):
        assert future.exception().type_name == "ZeroDivisionError"
        with pytest.raises(oxcart.RemoteError, match="division by zero"):
            future.result()


@pytest.mark.parametrize("method", ["result", "exception"])
@pytest.mark.parametrize("timeout", [0, 0.05])
def test_giving_up_on_a_wait_leaves_the_call_running(gate, remote, method, timeout):
    future = remote.hold.submit("tag")
    with pytest.raises(oxcart.Timeout):
        getattr(future, method)(timeout=timeout)
    assert not future.done()
    gate.open()
    assert future.result() == "tag"


def test_every_thread_that_waits_on_a_future_is_woken(gate, remote):
    future = remote.hold.submit("tag")
    waiters = [in_background(future.result) for _ in range(4)]
    assert is_blocked(waiters[0])
    gate.open()
    assert results(waiters) == ["tag"] * 4


def test_a_call_runs_although_its_future_is_dropped(gate, remote):
    for tag in range(3):
        remote.hold.submit(tag)
    gate.open()
    eventually(lambda: gate.started == [0, 1, 2])


def test_callbacks_run_in_order_with_the_finished_future(gate, remote):
    seen = queue.SimpleQueue()
    future = remote.hold.submit("tag")
    for index in range(3):
        future.add_done_callback(lambda done, index=index: seen.put((index, done)))
    assert seen.empty()
    gate.open()
    assert [seen.get(timeout=PATIENCE) for _ in range(3)] == [(i, future) for i in range(3)]


def test_a_callback_runs_although_its_future_is_dropped(gate, remote):
    seen = queue.SimpleQueue()
    remote.hold.submit("tag").add_done_callback(lambda done: seen.put(done.result()))
    gate.open()
    assert seen.get(timeout=PATIENCE) == "tag"


def test_a_callback_on_a_finished_future_runs_at_once(gate, remote):
    gate.open()
    future = remote.hold.submit()
    future.result()
    threads = []
    future.add_done_callback(lambda _: threads.append(threading.get_ident()))
    assert threads == [threading.get_ident()]


@pytest.mark.parametrize("ending", ["cancel", "expire", "close"])
def test_a_callback_runs_however_the_call_ends(gate, client, ending):
    seen = queue.SimpleQueue()
    future = client.remote("server", timeout=0.1 if ending == "expire" else None).hold.submit()
    future.add_done_callback(lambda done: seen.put(type(done.exception())))
    {"cancel": future.cancel, "expire": lambda: None, "close": client.close}[ending]()
    assert seen.get(timeout=PATIENCE) is (
        oxcart.Timeout if ending == "expire" else oxcart.Cancelled
    )


def test_a_callback_may_make_a_blocking_call(gate, remote):
    seen = queue.SimpleQueue()
    remote.hold.submit(1).add_done_callback(lambda done: seen.put(remote.hold(done.result() + 1)))
    gate.open()
    assert seen.get(timeout=PATIENCE) == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_raising_callback_stops_no_other(gate, remote):
    reached = threading.Event()
    future = remote.hold.submit()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: reached.set())
    gate.open()
    assert reached.wait(PATIENCE)


def test_a_callback_that_races_its_reply_runs_exactly_once(gate, remote):
    gate.open()
    seen = []
    for tag in range(2000):
        remote.hold.submit(tag).add_done_callback(lambda done: seen.append(done.result()))
    eventually(lambda: len(seen) >= 2000)
    assert sorted(seen) == list(range(2000))


def test_a_future_says_whether_it_was_cancelled(gate, remote):
    kept, dropped = remote.hold.submit(), remote.hold.submit()
    dropped.cancel()
    assert (kept.cancelled(), dropped.cancelled()) == (False, True)
    gate.open()
    kept.result(timedelta(seconds=PATIENCE))
    assert not kept.cancelled()
