"""oxcart.wait and oxcart.as_completed."""

import concurrent.futures
import ctypes
import itertools
import os
import signal
import threading
import weakref

import pytest
import torch
from support.waiting import PATIENCE, in_background, is_blocked

import oxcart
from oxcart import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION

CONDITIONS = ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION


@pytest.fixture(autouse=True)
def inverse(server):
    server.define("invert", lambda x: 1 / x)


@pytest.fixture
def stuck(remote, gate):
    return [remote.hold.submit(tag) for tag in "ab"]


def test_wait_returns_when_all_have_ended_in_any_way(remote, gate, stuck):
    futures = [*stuck, remote.invert.submit(0), remote.invert.submit(1)]
    stuck[1].cancel()
    waiting = in_background(oxcart.wait, iter(futures * 2))
    assert is_blocked(waiting)
    gate.open()
    ended = waiting.result(PATIENCE)
    assert (ended.done, ended.not_done) == (set(futures), set())


def test_first_completed_returns_for_a_result_or_a_cancellation(remote, stuck):
    quick = remote.invert.submit(1)
    when = concurrent.futures.FIRST_COMPLETED
    assert oxcart.wait([*stuck, quick], return_when=when) == ({quick}, set(stuck))
    waiting = in_background(oxcart.wait, stuck, None, when)
    stuck[1].cancel()
    assert waiting.result(PATIENCE) == ({stuck[1]}, {stuck[0]})


def test_first_exception_passes_over_results_and_cancellations(remote, gate, stuck):
    good, cancelled = remote.invert.submit(1), remote.hold.submit()
    cancelled.cancel()
    waiting = in_background(oxcart.wait, [good, cancelled, *stuck], None, FIRST_EXCEPTION)
    bad = remote.invert.submit(0)
    assert oxcart.wait([*stuck, good, bad], None, FIRST_EXCEPTION) == ({good, bad}, set(stuck))
    assert is_blocked(waiting)
    gate.open()
    assert not waiting.result(PATIENCE).not_done


@pytest.mark.parametrize("when", CONDITIONS)
@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_timeout_leaves_the_calls_going(gate, stuck, when, timeout):
    assert oxcart.wait(stuck, timeout, when) == (set(), set(stuck))
    gate.open()
    assert [future.result() for future in stuck] == ["a", "b"]


def test_no_futures_are_no_wait():
    assert [oxcart.wait([], None, when) for when in CONDITIONS] == [(set(), set())] * 3
    assert list(oxcart.as_completed({})) == []


def test_as_completed_gives_each_once_as_it_ends(remote, gate, stuck):
    quick = remote.invert.submit(1)
    endings = oxcart.as_completed([*stuck, quick, quick])
    assert next(endings) is quick
    stuck[1].cancel()
    assert next(endings) is stuck[1]
    gate.open()
    assert list(endings) == [stuck[0]]


@pytest.mark.parametrize("left", [1, 2])
def test_as_completed_gives_what_has_ended_before_it_times_out(remote, stuck, left):
    quick = remote.invert.submit(1)
    quick.result()
    endings = oxcart.as_completed([*stuck[:left], quick], timeout=0.01)
    assert next(endings) is quick
    with pytest.raises(concurrent.futures.TimeoutError, match=f"{left} of {left + 1} futures"):
        next(endings)


def test_as_completed_keeps_no_future_that_it_has_given(remote, stuck):
    endings = oxcart.as_completed([*stuck, remote.invert.submit(1), remote.invert.submit(2)])
    given = [weakref.ref(next(endings)) for _ in range(2)]
    assert [future() for future in given] == [None, None]


def test_a_dict_may_have_futures_as_values_or_as_keys(remote):
    by_name = {f"model-{x}": remote.invert.submit(x) for x in (1, 2)}
    names = {future: name for name, future in by_name.items()}
    for futures in by_name, names:
        assert oxcart.wait(futures) == (set(names), set())
        found = {names[future]: future.result() for future in oxcart.as_completed(futures)}
        assert found == {"model-1": 1, "model-2": 0.5}


def test_thousands_of_futures_of_several_peers_and_of_a_group(server, remote, club):
    (member,) = club.found(1)
    futures = [remote.invert.submit(1) for _ in range(3000)]
    futures += [server.submit("server", "invert", 1) for _ in range(3000)]
    futures.append(member.all_reduce(torch.tensor(1.0)))
    assert sum(future.result(0) for future in oxcart.as_completed(futures)) == 6001
    assert not oxcart.wait(futures, None, FIRST_EXCEPTION).not_done


def test_polling_keeps_neither_memory_nor_descriptors(remote, gate):
    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap

    def poll(times):
        for _ in range(times):
            assert not oxcart.wait(futures, 0, FIRST_COMPLETED).done
        counts = mallinfo().counts  # hblkhd and uordblks are the bytes in use.
        return counts[4] + counts[7], len(os.listdir("/proc/self/fd"))

    futures = [remote.hold.submit() for _ in range(100)]
    remote.invert(1)  # The link is up, and the calls have arrived.
    (memory, descriptors), (later_memory, later_descriptors) = poll(10), poll(1000)
    assert later_memory - memory < 2 << 20  # Keeping every notice would take 10 MB.
    assert later_descriptors - descriptors < 100


@pytest.mark.parametrize("when", CONDITIONS)
def test_ctrl_c_ends_the_wait_and_no_call(stuck, when):
    main = threading.get_ident()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, signal.pthread_kill, (main, signal.SIGINT)).start()
        oxcart.wait(stuck, None, when)
    assert not any(future.done() for future in stuck)


def test_a_wait_works_in_a_callback(remote, gate, stuck):
    ended = concurrent.futures.Future()
    stuck[0].add_done_callback(
        lambda _: ended.set_result(list(oxcart.as_completed(map(remote.invert.submit, (1, 2)))))
    )
    gate.open()
    assert {future.result() for future in ended.result(PATIENCE)} == {1, 0.5}


def test_a_wait_that_only_its_own_thread_could_end_raises(server, remote):
    @server.define("again")
    def again(depth):
        if depth:
            list(oxcart.as_completed([server.submit("server", "again", 0)]))

    with pytest.raises(oxcart.RemoteError, match="would deadlock"):
        remote.again(1)


@pytest.mark.parametrize("wait", [oxcart.wait, oxcart.as_completed])
def test_bad_arguments_are_named_at_once(remote, wait):
    future = remote.invert.submit(1)
    with pytest.raises(TypeError, match="list, set or dict of futures, not Future"):
        wait(future)
    with pytest.raises(TypeError, match=r"only oxcart.Future, not concurrent\.futures"):
        wait([future, concurrent.futures.Future()])
    with pytest.raises(TypeError, match=r"only oxcart.Future, not builtins\.int"):
        wait(itertools.count())
    with pytest.raises(TypeError, match="timeout must be a number"):
        wait([future], "1")
    with pytest.raises(ValueError, match="return_when must be one of"):
        oxcart.wait([future], return_when="first")
