"""Actors in processes of their own. These import torch, so tests share one where they can."""

import os
import signal
import time
from fractions import Fraction

import pytest
import torch
from support.compare import assert_same
from support.links import transport_between
from support.processes import is_running
from support.waiting import PATIENCE, PROMPT, eventually, in_background, in_threads

import oxcart


class Counter:
    def __init__(self, start=0, *, step=1):
        self.value, self.step = start, step
        self.peer = oxcart.current_peer()
        self.peer.define("is_asleep", lambda: self.asleep)
        self.asleep = False

    def advance(self):
        self.value += self.step
        return self.value

    def identify(self):
        return oxcart.current_peer().name, oxcart.current_peer() is self.peer

    def pid(self):
        return os.getpid()

    def listen(self):
        return self.peer.listen()

    def sleep(self):
        self.asleep = True
        time.sleep(10 * PATIENCE)

    @oxcart.batched(oxcart.Batching(8))
    def scale(self, x):
        return x * float(self.step)


@pytest.fixture(scope="module")
def counter():
    # Spawned from a thread that ends: an actor's life is tied to the parent process alone.
    options = {"args": (10,), "kwargs": {"step": Fraction(1, 2)}, "allow_pickle": True}
    spawning = in_background(lambda: oxcart.spawn(Counter, name="counter", **options))
    with spawning.result() as remote:
        yield remote


def test_an_actor_keeps_state_from_its_arguments_in_another_process(counter):
    assert isinstance(counter, oxcart.Remote)
    assert counter.pid() != os.getpid()
    assert [counter.advance(), counter.advance.submit().result()] == [Fraction(21, 2), 11]


def test_current_peer_is_the_actors_peer(counter):
    assert counter.identify() == ("counter", True)


def test_there_is_no_current_peer_elsewhere():
    with pytest.raises(oxcart.Error, match="spawn"):
        oxcart.current_peer()


def test_other_peers_can_reach_an_actor(counter, make_peer):
    other = make_peer()
    other.connect(counter.listen())
    assert_same(other.call("counter", "scale", torch.ones(2)), torch.full((2,), 0.5))
    assert transport_between(other, "counter") == "shm"


def test_an_actor_leaves_ctrl_c_to_its_parent(counter):
    pid = counter.pid()
    os.kill(pid, signal.SIGINT)
    time.sleep(0.2)
    assert counter.pid() == pid


def test_leaving_the_with_block_ends_even_a_busy_actor():
    class Local(Counter):  # Cannot be imported by the child.
        pass

    with oxcart.spawn(Local) as actor:
        pid = actor.pid()
        sleeping = actor.sleep.submit()
        eventually(actor.is_asleep)
    assert not is_running(pid)
    assert isinstance(sleeping.exception(PROMPT), oxcart.Error)


def test_calls_to_a_dead_actor_fail_at_once():
    with oxcart.spawn(Counter) as actor:
        pid = actor.pid()
        sleeping = actor.sleep.submit()
        os.kill(pid, signal.SIGKILL)
        assert type(sleeping.exception(PROMPT)) is oxcart.PeerLost
        assert type(in_background(actor.advance).exception(PROMPT)) is oxcart.PeerLost


def test_a_raising_constructor_is_a_remote_error_and_leaves_no_process():
    class Broken:
        def __init__(self):
            raise LookupError(os.getpid())

    with pytest.raises(oxcart.RemoteError, match="in __init__") as error:
        oxcart.spawn(Broken)
    assert error.value.type_name == "LookupError"
    assert not is_running(int(error.value.message))


def test_a_constructor_that_kills_its_process_is_reported():
    class Fatal:
        def __init__(self):
            os._exit(7)

    with pytest.raises(oxcart.PeerLost):
        oxcart.spawn(Fatal)


def test_a_bad_peer_option_is_refused_in_the_parent():
    with pytest.raises(ValueError, match="transport"):
        oxcart.spawn(Counter, transport="udp")


def own_two_actors(parent):
    torch.ones(700, 700).add(1)  # Starts OpenMP's threads, which a forked child would wait for.
    actors = in_threads(2, lambda _: oxcart.spawn(Counter))
    assert actors[0].scale(torch.ones(700, 700)).sum() == 700 * 700
    pids = [actor.pid() for actor in actors]
    actors[0].sleep.submit()
    eventually(actors[0].is_asleep)
    parent.send(pids)
    parent.recv()


def test_actors_end_when_their_parent_is_killed(start_child):
    owner = start_child(own_two_actors)
    pids = owner.receive(2 * PATIENCE)
    assert all(map(is_running, pids))
    owner.kill()
    eventually(lambda: not any(map(is_running, pids)))
