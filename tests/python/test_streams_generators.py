"""What the author of a generator can count on."""

import asyncio
import contextvars
import functools
import itertools
import threading
import time
import weakref

import pytest
import torch
from support.compare import assert_same
from support.state import WINDOW, serve_as
from support.waiting import eventually, wait_until_queued

import oxcart

FORMS = pytest.mark.parametrize("form", ["plain", "plain workers", "async", "plain on a loop"])


def serve(server, form, generator):
    """Serves it as "items". For an async form it is wrapped in an async generator."""

    async def awaiting(*args):
        items = generator(*args)
        try:
            for item in items:
                yield item
        finally:
            items.close()

    serve_as(form, server, "items", awaiting if "async" in form else generator)


@FORMS
def test_any_tree_is_an_item_and_there_may_be_none(server, remote, form):
    trees = [None, (), {"x": torch.arange(3), "y": [1.5, "a"]}, torch.ones(100_000), False]
    serve(server, form, lambda number: (yield from trees[:number]))
    assert_same(list(remote.items.stream(len(trees))), trees)
    assert list(remote.items.stream(0)) == []


@FORMS
@pytest.mark.parametrize("size", [1, 50_000])
def test_an_item_is_captured_at_its_yield(server, remote, form, size):
    def items():
        buffer = torch.zeros(size)
        for _ in range(20):
            yield buffer.add_(1)

    serve(server, form, items)
    kept = list(remote.items.stream())
    assert [(item.min(), item.max()) for item in kept] == [(n, n) for n in range(1, 21)]


@FORMS
def test_a_paused_stream_holds_no_item_and_an_ended_one_no_argument(server, remote, form):
    references = []

    def watched(tensor):
        references.append(weakref.ref(tensor))
        return tensor

    def plain(x):
        watched(x)
        while True:
            yield watched(torch.zeros(200_000))

    async def awaiting(x):
        watched(x)
        while True:
            yield watched(torch.zeros(200_000))

    serve_as(form, server, "items", awaiting if "async" in form else plain)
    with remote.items.stream(torch.ones(1)):
        eventually(
            lambda: [bool(each() is not None) for each in references] == [True, False, False]
        )
    eventually(lambda: references[0]() is None)


@FORMS
def test_wrong_arguments_and_odd_exceptions_are_remote_errors(server, remote, form):
    def items(name):
        yield 1
        raise {"StopIteration": StopIteration, "SystemExit": SystemExit}[name]

    serve(server, form, items)
    for args, expected in ((), "TypeError"), (["StopIteration"],) * 2, (["SystemExit"],) * 2:
        with pytest.raises(oxcart.RemoteError, match=expected[0] if args else expected):
            list(remote.items.stream(*args))


@FORMS
def test_a_finally_that_raises_after_the_reader_left_is_logged(server, remote, form, caplog):
    def items():
        try:
            yield from itertools.count()
        finally:
            raise OSError("the cleanup failed")

    serve(server, form, items)
    with remote.items.stream() as stream:
        next(stream)
    eventually(lambda: "the cleanup failed" in caplog.text)


def test_an_async_generator_is_cancelled_where_it_awaits(server, remote):
    ended = threading.Event()

    @server.define("items")
    async def items():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            ended.set()

    with remote.items.stream() as stream:
        assert next(stream) == 1
    eventually(ended.is_set)


@pytest.mark.parametrize("form", ["plain", "async", "actor", "plain on a loop"])
def test_streams_take_turns_at_each_yield(server, remote, gate, form):
    order = []

    def items(tag):
        gate.hold()
        for index in range(40):
            order.append(tag)
            if len(set(order)) < 3:  # Another thread must still hand the others to the loop.
                time.sleep(0.05)
            yield index

    serve(server, form, items)
    streams = [remote.items.stream(tag) for tag in "abc"]
    eventually(lambda: server.stats()["functions"]["items"]["calls"] == 3)
    gate.open()
    assert [len(list(stream)) for stream in streams] == [40] * 3
    together = order[max(map(order.index, "abc")) :][:30]
    assert [together.count(tag) for tag in "abc"] == [10] * 3


def test_a_stream_that_is_closed_in_the_queue_never_starts(server, remote, gate):
    serve(server, "plain", lambda tag: (yield gate.hold(tag)))
    first, second = remote.items.stream("first"), remote.items.stream("second")
    eventually(lambda: gate.started)
    wait_until_queued(server, "items", 1)
    second.close()
    remote.nothing.submit().exception()  # The server has then seen the cancel.
    gate.open()
    assert list(first) + list(remote.items.stream("third")) == gate.started == ["first", "third"]


@pytest.mark.parametrize("has_loop", [False, True])
def test_an_actors_methods_run_between_the_items_of_its_stream(server, remote, has_loop):
    class Actor:
        value = 0

        def watch(self):
            while self.value == 0:
                yield threading.get_ident()

        def stop(self):
            self.value = 1
            return threading.get_ident()

    if has_loop:
        Actor.nap = staticmethod(asyncio.sleep)
    server.expose(Actor())
    stream = remote.watch.stream()
    assert {next(stream), remote.stop(), *stream} == {remote.stop()}


@FORMS
def test_each_generator_keeps_its_modes_variables_and_context(server, make_peer, address, form):
    variable, at_end = contextvars.ContextVar("variable", default=None), {}

    def look():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return *modes, torch.is_inference_mode_enabled(), variable.get(), oxcart.context().callers

    def items(mode):
        assert variable.get() is None
        variable.set(mode)
        scopes = {"grad": torch.enable_grad, "inference": torch.inference_mode}
        with scopes.get(mode, lambda: torch.autocast("cpu", enabled=mode == "autocast"))():
            try:
                while True:
                    yield look()
            finally:
                at_end[mode] = look()

    serve(server, form, items)
    streams, expected = {}, {}
    for mode in ("grad", "autocast", "inference", "none"):
        (peer := make_peer(mode)).connect(address)
        streams[mode] = peer.stream("server", "items", mode)
        expected[mode] = mode == "grad", mode == "autocast", mode == "inference", mode, [mode]
    for _ in range(WINDOW + 10):
        assert {mode: next(stream) for mode, stream in streams.items()} == expected
    streams.clear()
    eventually(lambda: len(at_end) == len(expected))
    assert at_end == expected


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def upto(limit):
    yield from range(limit)


async def upto_async(limit):
    for index in range(limit):
        yield index


class Callable:
    def __call__(self, limit):
        yield from range(limit)


class Module(torch.nn.Module):
    def forward(self, limit):
        yield from range(limit)


@pytest.mark.parametrize(
    "function",
    [
        passing_on(upto),
        passing_on(upto_async),
        torch.no_grad()(upto),
        torch.inference_mode()(passing_on(upto)),
        functools.partial(upto),
        functools.partial(upto_async),
        functools.partial(passing_on(upto)),
        Callable(),
        Callable().__call__,
        Module(),
    ],
    ids=[
        "wraps",
        "wraps async",
        "no_grad",
        "two decorators",
        "partial",
        "partial async",
        "partial of wraps",
        "object",
        "method",
        "module",
    ],
)
def test_a_wrapped_generator_streams(server, remote, function):
    server.define("items", function)
    assert list(remote.items.stream(3)) == [0, 1, 2]
    with pytest.raises(oxcart.Error, match=r"stream\("):
        remote.items(3)


def test_a_decorator_that_uses_a_generator_up_makes_a_plain_function(server, remote):
    server.define("total", functools.wraps(upto)(lambda limit: sum(upto(limit))))
    assert remote.total(4) == 6
    with pytest.raises(oxcart.Error, match=r"call\("):
        list(remote.total.stream(4))


def test_a_plain_function_that_returns_a_generator_is_told_to_yield(server, remote):
    server.define("items", lambda limit: upto(limit))
    with pytest.raises(oxcart.Error, match="yield"):
        remote.items(3)


def test_a_generator_takes_no_batch(server):
    with pytest.raises(ValueError, match="Steps"):
        server.define("items", upto, batch=oxcart.Batching(4))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_may_relay_another_stream_and_its_cancellation(server, remote, is_async):
    ended = threading.Event()

    @server.define("source")
    def source():
        try:
            yield from itertools.count()
        finally:
            ended.set()

    def plain():
        yield from server.stream("server", "source")

    async def awaiting():
        async for item in server.stream("server", "source"):
            yield item

    server.define("relay", awaiting if is_async else plain)
    with remote.relay.stream() as stream:
        assert list(itertools.islice(stream, 300)) == list(range(300))
    eventually(ended.is_set)


@pytest.mark.parametrize("form", ["plain", "async"])
def test_a_generator_that_waits_for_its_own_function_is_told(server, remote, form):
    serve(server, form, lambda: (yield from server.stream("server", "items")))
    with pytest.raises(oxcart.RemoteError, match="deadlock"):
        list(remote.items.stream())
