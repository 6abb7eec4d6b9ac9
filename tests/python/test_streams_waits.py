"""Streams and sessions never hold up, or cut short, what they have no part in."""

import asyncio
import contextlib
import os
import signal
import threading

import pytest
import torch
from support.state import WINDOW
from support.waiting import eventually

import oxcart
from oxcart import Batching, State, Steps


def test_ctrl_c_stops_a_reader_that_is_written_in_c(server, remote):
    @server.define("endless")
    def endless():
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            yield 1

    with pytest.raises(KeyboardInterrupt):
        sum(remote.endless.stream())


def test_a_call_that_waits_for_a_row_lets_an_actors_other_calls_pass(server, remote):
    class Actor:
        def __init__(self):
            steps = Steps(lambda at: at, lambda at: (at + 1, at, False))
            self.count = oxcart.batched(Batching(2))(steps)

        def ping(self):
            return "pong"

    server.expose(Actor())
    streams = [remote.count.stream(torch.tensor(0)) for _ in range(3)]
    assert remote.ping() == "pong"
    streams[0].close()
    assert next(streams[2]) == 0


def test_closing_the_server_lets_a_paused_generator_await_in_its_finally(server, remote):
    cleaned = threading.Event()

    @server.define("endless")
    async def endless():
        try:
            while True:
                yield 1
        finally:
            await asyncio.sleep(0.05)
            cleaned.set()

    stream = remote.endless.stream()
    eventually(lambda: server.stats()["functions"]["endless"]["items"] >= WINDOW - 1)
    server.close()
    eventually(cleaned.is_set)
    stream.close()


def test_an_on_close_that_is_cancelled_stops_no_later_call(server, remote):
    def on_close(slots, reason):
        raise asyncio.CancelledError

    @server.define("add", state=State(0, on_close=on_close, max_sessions=1))
    async def add(total, x):
        return total + x, total + x

    remote.add.open().close()
    assert remote.add.open()(2) == 2


def test_one_flag_in_a_tensor_ends_all_rows(server, remote):
    steps = Steps(lambda at: at, lambda at: (at + 1, at, (at >= 2).all()))
    server.define("count", steps, batch=Batching(2, max_wait=float("inf")))
    streams = [remote.count.stream(torch.tensor(0)) for _ in range(2)]
    assert [list(stream) for stream in streams] == [[0, 1, 2]] * 2


def test_a_stream_that_timed_out_never_looks_complete(server, client):
    release = threading.Event()

    @server.define("stuck")
    def stuck():
        release.wait()
        yield

    stream = client.remote("server", timeout=0.05).stuck.stream()
    for _ in range(2):
        with pytest.raises(oxcart.Timeout):
            list(stream)
    release.set()


def test_async_with_and_aclosing_close_a_stream(server, remote):
    @server.define("endless")
    def endless():
        while True:
            yield 1

    async def read():
        first, second = remote.endless.stream(), remote.endless.stream()
        async with first as entered, contextlib.aclosing(second):
            assert (await anext(entered), await anext(second)) == (1, 1)
        return list(first), list(second)

    assert asyncio.run(read()) == ([], [])


def test_open_on_a_glob_finds_the_match_that_has_room(make_peer):
    caller = make_peer("caller")
    for index, most in enumerate([1, 1, 10]):
        replica = make_peer(f"model-{index}")
        replica.define("f", lambda state: (state, None), state=State(0, max_sessions=most))
        caller.connect(replica.listen())
    eventually(lambda: len(caller.stats()["links"]) == 3)
    function = caller.remote("model-*").f
    sessions = [function.open() for _ in range(12)]
    assert sum(session.peer == "model-2" for session in sessions) == 10
    with pytest.raises(oxcart.Overloaded, match="max_sessions"):
        function.open()


def test_an_async_context_manager_does_not_make_an_actor_async(server, remote):
    class Actor:
        @contextlib.asynccontextmanager
        async def held(self):
            yield

        def run(self):
            return asyncio.run(asyncio.sleep(0, "ran"))

    server.expose(Actor())
    assert remote.run() == "ran"
