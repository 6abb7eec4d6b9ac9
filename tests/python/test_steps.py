"""Streams whose calls share batches. test_streams.py has what they share with generators."""

import asyncio
import itertools
import json
import math
import random
import weakref

import pytest
import torch
from support.service import Gate
from support.state import WINDOW, Ends
from support.waiting import eventually, in_threads, wait_until_queued

import oxcart
from oxcart import Batching, Each, Steps

ENDLESS = 10**9


class Countdown:
    """Serves "down", which streams n, n - 1, ..., 1. The first start waits for the gate."""

    def __init__(self, server, remote, gate, max_size=4, **options):
        self.runs, self.ends = [], Ends()
        self._server, self._remote, self._gate = server, remote, gate
        steps = Steps(self.start, self.step, on_close=self.ends)
        server.define("down", steps, batch=Batching(max_size, **options))

    def start(self, n):
        self._gate.hold()
        self.runs.append(("start", n.tolist(), oxcart.context().slots))
        assert (n != 0).all()
        return n

    def step(self, n):
        self.runs.append(("step", n.tolist(), oxcart.context().slots))
        n -= 1
        assert (n != -3).all()
        return n, n + 1, n == 0

    def stream(self, first, *others):
        """The others all arrive while the first is starting."""
        streams = [self._remote.down.stream(torch.tensor(first))]
        eventually(lambda: self._gate.started)
        streams += [self._remote.down.stream(torch.tensor(n)) for n in others]
        wait_until_queued(self._server, "down", len(others))
        self._gate.open()
        return streams


@pytest.fixture
def countdown(server, remote, gate):
    return lambda **options: Countdown(server, remote, gate, **options)


def down_from(n):
    return list(range(n, 0, -1))


def test_calls_join_and_leave_between_steps(countdown, server):
    model = countdown()
    assert [list(stream) for stream in model.stream(3, 1, 4)] == [[3, 2, 1], [1], [4, 3, 2, 1]]
    assert model.runs == [
        ("start", [3], [0]),
        ("step", [3], [0]),
        ("start", [1, 4], [1, 2]),
        ("step", [2, 1, 4], [0, 1, 2]),
        ("step", [1, 3], [0, 2]),
        ("step", [2], [2]),
        ("step", [1], [2]),
    ]
    model.ends.reasons(3)
    assert model.ends == [([1], "closed"), ([0], "closed"), ([2], "closed")]
    stats = server.stats()["functions"]["down"]
    assert [stats[key] for key in ("calls", "items", "streams")] == [3, 8, 0]
    assert stats["batch_sizes"] == {1: 4, 2: 2, 3: 1}


@pytest.mark.parametrize("sizes", [None, (2, 8)])
def test_at_most_max_size_rows_run_and_their_slots_are_below_it(countdown, sizes):
    model = countdown(max_size=3, sizes=sizes)
    limits = random.Random(0).choices(range(1, 9), k=20)
    assert [list(stream) for stream in model.stream(*limits)] == list(map(down_from, limits))
    for _, rows, slots in model.runs:
        assert len(set(slots)) == len(slots) and max(slots) < 3
        assert len(rows) in (sizes or [len(slots)])
    assert max(len(slots) for *_, slots in model.runs) == 3
    assert model.ends.reasons(20) == ["closed"] * 20


def test_a_lagging_row_sits_out_and_a_left_one_gives_up_its_place(countdown, remote):
    model = countdown(max_size=2)
    lagging, other = model.stream(ENDLESS, 2 * WINDOW)
    assert list(other) == down_from(2 * WINDOW)
    assert model.runs[-1] == ("step", [1], [1])
    assert sum(0 in slots for kind, _, slots in model.runs if kind == "step") <= WINDOW

    blocker, waiting = (remote.down.stream(torch.tensor(n)) for n in (ENDLESS, 2))
    assert next(blocker) == ENDLESS
    blocker.close()
    assert list(waiting) == [2, 1]
    assert list(itertools.islice(lagging, 200)) == list(range(ENDLESS, ENDLESS - 200, -1))


def test_on_close_gives_the_reason(countdown, server, make_peer, address):
    model, visitor = countdown(), make_peer()
    visitor.connect(address)
    streams = [*model.stream(ENDLESS, ENDLESS), visitor.stream("server", "down", torch.tensor(999))]
    for stream in streams:
        next(stream)
    streams[0].close()
    assert model.ends.reasons(1) == ["closed"]
    visitor.close()
    assert model.ends.reasons(2) == ["closed", "lost"]
    server.close()
    assert model.ends.reasons(3) == ["closed", "lost", "undefined"]
    assert sorted(slot for (slot,), _ in model.ends) == [0, 1, 2]


def test_a_start_that_raises_fails_only_those_that_join(countdown):
    model = countdown()
    running, *joining = model.stream(5, 0, 2)
    assert list(running) == down_from(5)
    for stream in joining:
        with pytest.raises(oxcart.RemoteError, match="AssertionError"):
            next(stream)
    assert model.ends.reasons(3) == ["closed"] * 3


def test_a_step_that_raises_fails_its_rows_and_the_next_call_works(countdown, remote):
    model = countdown()
    innocent, guilty = model.stream(9, -1)
    assert [next(innocent), next(innocent), next(guilty)] == [9, 8, -1]
    for stream in (innocent, guilty):
        with pytest.raises(oxcart.RemoteError, match="AssertionError"):
            next(stream)
    assert list(remote.down.stream(torch.tensor(2))) == [2, 1]
    assert model.ends.reasons(3) == ["closed"] * 3


def test_isolated_errors_fail_only_the_guilty_and_advance_no_row_twice(countdown):
    model = countdown(max_size=8, isolate_errors=True)
    first, bad_start, second, bad_step, third = model.stream(6, 0, 5, -1, 4)
    assert [list(stream) for stream in (first, second, third)] == list(map(down_from, (6, 5, 4)))
    assert next(bad_step) == -1
    for stream in (bad_start, bad_step):
        with pytest.raises(oxcart.RemoteError):
            next(stream)
    assert model.ends.reasons(5) == ["closed"] * 5


def test_isolated_errors_advance_no_object_twice(server, remote):
    def step(queues):
        items = Each(queue.pop(0) for queue in queues)
        assert "!" not in items
        return queues, items, [not queue for queue in queues]

    batch = Batching(3, max_wait=math.inf, values="each", isolate_errors=True)
    server.define("spell", Steps(lambda word: Each(map(list, word)), step), batch=batch)
    ox, bad, cart = (remote.spell.stream(word) for word in ("ox", "a!", "cart"))
    assert ("".join(ox), "".join(cart), next(bad)) == ("ox", "cart", "a")
    with pytest.raises(oxcart.RemoteError):
        next(bad)


def test_a_call_does_not_wait_for_a_full_batch_while_others_run(server, remote, gate):
    gate.open()
    Countdown(server, remote, gate, max_size=3, max_wait=math.inf)
    endless, *short = (remote.down.stream(torch.tensor(n)) for n in (ENDLESS, 1, 1))
    assert [list(stream) for stream in short] == [[1], [1]]
    assert list(remote.down.stream(torch.tensor(2))) == [2, 1]
    assert next(endless) == ENDLESS


@pytest.mark.parametrize("is_async", [False, True])
def test_a_gru_with_padded_prompts_equals_a_serial_loop(server, remote, is_async):
    torch.manual_seed(0)
    cell = torch.nn.GRUCell(4, 4)

    def start(prompt, limit):
        assert prompt.mask.sum(1).tolist() == prompt.sizes.view(-1).tolist()
        return {"hidden": prompt.data.sum(1), "left": limit}

    def step(state):
        hidden, left = cell(state["hidden"].sin(), state["hidden"]), state["left"] - 1
        return {"left": left, "hidden": hidden}, {"hidden": hidden}, left == 0

    async def awaiting(prompt, limit):
        await asyncio.sleep(0)
        return start(prompt, limit)

    batch = Batching(4, pad={"prompt": oxcart.Pad()}, values={"limit": "stack"})
    server.define("generate", Steps(awaiting if is_async else start, step), batch=batch)
    prompts = [torch.randn(length, 4) for length in (3, 1, 7, 2, 5, 4)]
    got = in_threads(6, lambda n: list(remote.generate.stream(prompts[n], limit=5 + 3 * n)))
    for n, (prompt, items) in enumerate(zip(prompts, got, strict=True)):
        hidden = prompt.sum(0)
        expected = [{"hidden": (hidden := cell(hidden.sin(), hidden))} for _ in range(5 + 3 * n)]
        torch.testing.assert_close(items, expected)


def test_a_rows_objects_may_grow_and_are_freed_when_it_ends(server, remote):
    class Cache:
        keys = torch.zeros(0)

    caches = weakref.WeakSet()

    def start(limit):
        caches.update(made := [Cache() for _ in limit])
        return {"cache": Each(made), "ids": Each(torch.zeros(0) for _ in limit), "limit": limit}

    def step(state):
        assert all(cache in caches for cache in state["cache"])
        ids = Each(torch.cat([own, torch.ones(1)]) for own in state["ids"])
        return {**state, "ids": ids}, ids, torch.tensor(list(map(len, ids))) == state["limit"]

    server.define("grow", Steps(start, step), batch=Batching(4))
    streams = [remote.grow.stream(torch.tensor(limit)) for limit in (3, 2, ENDLESS)]
    assert [list(map(len, stream)) for stream in streams[:2]] == [[1, 2, 3], [1, 2]]
    next(streams.pop())
    eventually(lambda: not caches)


@pytest.mark.parametrize(
    "as_done",
    [
        lambda done: done,
        lambda done: done.numpy(),
        lambda done: done[:, None],
        torch.Tensor.tolist,
        lambda done: Each(done.tolist()),
        list,
        lambda done: list(done.numpy()),
        lambda done: bool(done.all()),
    ],
    ids=["tensor", "numpy", "column", "list", "each", "scalars", "numpy scalars", "one for all"],
)
def test_the_forms_of_done(server, remote, as_done):
    steps = Steps(lambda n: n, lambda n: (n - 1, n, as_done(n == 1)))
    server.define("down", steps, batch=Batching(2, max_wait=math.inf))
    streams = [remote.down.stream(torch.tensor(2)) for _ in range(2)]
    assert [list(stream) for stream in streams] == [[2, 1], [2, 1]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: (s, 0), r"\(state, items, done\)"),
        (lambda s: None, r"\(state, items, done\)"),
        (lambda s: ({"x": s["x"][:, :1]}, 0, False), "'x'"),
        (lambda s: ({"x": s["x"].double()}, 0, False), "'x'.*float64"),
        (lambda s: ({"y": s["x"]}, 0, False), "'[xy]'"),
        (lambda s: (s, torch.zeros(3), False), "rows"),
        (lambda s: (s, 0, torch.zeros(1)), "done"),
        (lambda s: (s, 0, [False, False]), "done"),
        (lambda s: (s, 0, None), "done"),
        (lambda s: (s, 0, []), "done"),
    ],
)
def test_a_step_that_does_not_fit_is_a_batch_error(server, remote, step, message):
    ends = Ends()
    server.define("f", Steps(lambda x: {"x": x}, step, on_close=ends), batch=Batching(2))
    with pytest.raises(oxcart.BatchError, match=message):
        next(remote.f.stream(torch.zeros(2)))
    assert ends.reasons(1) == ["closed"]


@pytest.mark.parametrize(
    "state",
    [torch.zeros(3), torch.tensor(0), Each([1, 2]), object()],
    ids=["rows", "scalar", "each", "object"],
)
def test_a_start_without_a_row_for_each_call_is_refused(server, remote, state):
    server.define("f", Steps(lambda x: {"s": state}, lambda s: (s, 0, True)), batch=Batching(2))
    with pytest.raises(oxcart.Error, match=r"[.']s'"):
        next(remote.f.stream(torch.zeros(2)))


def test_a_state_of_another_shape_may_start_only_when_no_call_runs(server, remote):
    steps = Steps(lambda x: x, lambda x: (x, x, False))
    server.define("repeat", steps, batch=Batching(4))
    with remote.repeat.stream(torch.ones(2)) as running:
        next(running)
        with pytest.raises(oxcart.BatchError, match="state"):
            next(remote.repeat.stream(torch.ones(3)))
        assert all(item.tolist() == [1, 1] for item in itertools.islice(running, WINDOW + 5))
    eventually(lambda: server.stats()["functions"]["repeat"]["streams"] == 0)
    assert next(remote.repeat.stream(torch.ones(3))).tolist() == [1, 1, 1]


def test_steps_may_keep_everything_by_slot_and_take_no_arguments(server, remote):
    left = {}

    def start():
        left.update(dict.fromkeys(oxcart.context().slots, 3))

    def step(state):
        slots = oxcart.context().slots
        left.update({slot: left[slot] - 1 for slot in slots})
        return state, Each(left[slot] for slot in slots), [not left[slot] for slot in slots]

    server.define("down", Steps(start, step), batch=Batching(2))
    streams = [remote.down.stream() for _ in range(5)]
    assert [list(stream) for stream in streams] == [[2, 1, 0]] * 5


def test_steps_leave_turns_to_an_actors_other_methods(server, remote):
    class Model:
        def __init__(self):
            self.is_done = False
            steps = Steps(lambda x: x, lambda x: (x, torch.is_grad_enabled(), self.is_done))
            self.run = oxcart.batched(Batching(4))(steps)

        def stop(self):
            self.is_done = True

    server.expose(Model())
    stream = remote.run.stream(torch.ones(1))
    assert next(stream) is False
    remote.stop()
    assert not any(stream)


def test_bad_definitions_are_refused(server):
    steps = Steps(print, print)
    for options, message in [
        ({}, "Batching"),
        ({"batch": Batching(2, mode="cat")}, "stack"),
        ({"batch": Batching(2), "workers": 2}, "workers"),
        ({"batch": Batching(2), "state": oxcart.State(0)}, "State"),
    ]:
        with pytest.raises(ValueError, match=message):
            server.define("f", steps, **options)
    for name in ("start", "step", "on_close"):
        with pytest.raises(TypeError, match=name):
            Steps(**{"start": print, "step": print, name: 1})
    server.define("f", steps, batch=Batching(2))


def test_a_trace_shows_steps_items_and_sessions(server, client, remote, gate, tmp_path):
    gate.open()
    model = Countdown(server, remote, gate)
    server.define("up", lambda: (yield from range(3)))
    server.define("next", lambda n: (n + 1, n), state=oxcart.State(0))
    session = remote.next.open()
    with oxcart.trace(client, tmp_path / "trace.json", others=["server"]):
        assert list(remote.down.stream(torch.tensor(3))) == [3, 2, 1]
        assert (list(remote.up.stream()), session()) == ([0, 1, 2], 0)
        model.ends.reasons(1)
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]

    def details(name, key):
        return [e["args"][key] for e in events if e["ph"] == "X" and e["name"] == name]

    assert details("call", "function") == ["down", "up", "next"]
    assert details("batch", "closed_by").count("step") == 3
    handlers = details("handler", "function")
    assert [handlers.count(name) for name in ("down", "up", "next")] == [4, 4, 1]


def test_on_close_is_not_run_for_a_call_that_start_never_saw(server, remote, cleanup):
    gate, held, closed = Gate(), set(), []
    cleanup.callback(gate.open)

    async def block():
        gate.hold()

    async def start(x):
        held.update(oxcart.context().slots)
        return x

    async def step(state):
        return state, state, True

    def on_close(slots, reason):
        closed.append(slots[0] in held)
        held.difference_update(slots)

    server.define("block", block)
    server.define("ping", lambda: None)
    server.define("f", oxcart.Steps(start, step, on_close=on_close), batch=oxcart.Batching(1))
    blocked = remote.block.submit()
    eventually(lambda: gate.started)
    stream = remote.f.stream(torch.ones(1))  # It gets its slot, and then waits for the loop.
    eventually(lambda: server.stats()["functions"]["f"]["streams"] == 1)
    stream.close()
    remote.ping()
    gate.open()
    blocked.result()

    assert len(list(remote.f.stream(torch.ones(1)))) == 1
    eventually(lambda: closed and not held)
    assert closed == [True]


def test_on_close_is_not_run_for_a_call_that_closing_drops_before_start(server, remote, cleanup):
    gate, started, closed = Gate(), [], []
    cleanup.callback(gate.open)

    async def block():
        gate.hold()

    async def start(x):
        started.extend(oxcart.context().slots)
        return x

    async def step(state):
        return state, state, False

    def on_close(slots, reason):
        closed.extend(slots)

    server.define("block", block)
    server.define("f", Steps(start, step, on_close=on_close), batch=Batching(1))
    on_close = weakref.ref(on_close)
    remote.block.submit()
    eventually(lambda: gate.started)
    stream = remote.f.stream(torch.ones(1))
    eventually(lambda: server.stats()["functions"]["f"]["streams"] == 1)
    server.close()
    gate.open()
    with pytest.raises(oxcart.PeerLost):
        next(stream)
    eventually(lambda: on_close() is None)  # The server has let go of it, and so cannot call it.
    assert closed == started
