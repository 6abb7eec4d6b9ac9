"""The forms that a session's state may take, and those that are refused."""

import collections
import copy
import dataclasses
import gc
import math
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.state import START, mix, serial
from support.waiting import eventually, in_threads, results
from tensordict import TensorDict

import oxcart
from oxcart import Batching, Each, State

Cell = collections.namedtuple("Cell", "h c")
BATCHINGS = pytest.mark.parametrize("batch", [None, Batching(4)], ids=["plain", "batched"])


@dataclasses.dataclass
class Memory:
    keys: torch.Tensor


def full(size, **options):
    return Batching(size, max_wait=math.inf, **options)


def test_a_gru_equals_a_serial_loop(server, remote):
    torch.manual_seed(0)
    gru, head = torch.nn.GRUCell(3, 8), torch.nn.Linear(8, 2)
    episodes = torch.randn(5, 12, 3)

    @server.define("act", batch=Batching(4, sizes=(2, 4)), state=State(torch.ones(8)), workers=2)
    def act(hidden, obs):
        hidden = gru(obs, hidden)
        return hidden, head(hidden)

    def play(index):
        with remote.act.open() as session:
            return torch.stack(results([session.submit(obs) for obs in episodes[index]]))

    for episode, actions in zip(episodes, in_threads(5, play), strict=True):
        hidden = torch.ones(8)
        expected = [head(hidden := gru(obs, hidden)) for obs in episode]
        torch.testing.assert_close(actions, torch.stack(expected))


@pytest.mark.parametrize("rows", [(1, 1, 1), (3, 1, 2)])
def test_an_lstm_with_rows_on_dim_1_and_masks_equals_a_serial_loop(server, remote, rows):
    torch.manual_seed(0)
    lstm, initial = torch.nn.LSTM(3, 5, num_layers=2), (torch.randn(2, 5), torch.randn(2, 5))

    @server.define("act", batch=full(sum(rows), mode="cat", sizes=[8]), state=State(initial, dim=1))
    def act(state, obs):
        output, state = lstm(obs[None], state)
        return state, output[0]

    sessions = [remote.act.open(rows=n) for n in rows]
    assert tuple(session.rows for session in sessions) == rows
    state = first = [part[:, None].repeat(1, sum(rows), 1) for part in initial]
    for obs in torch.randn(10, sum(rows), 3):
        futures = [s.submit(part) for s, part in zip(sessions, obs.split(rows), strict=True)]
        done = torch.rand(sum(rows)) < 0.3
        for session, mask in zip(sessions, done.split(rows), strict=True):
            session.reset(mask)
        expected, state = lstm(obs[None], state)
        state = [torch.where(done[:, None], *pair) for pair in zip(first, state, strict=True)]
        torch.testing.assert_close(torch.cat(results(futures)), expected[0])


@BATCHINGS
@pytest.mark.parametrize(
    "initial",
    [
        torch.arange(6.0).view(2, 3).t(),
        torch.ones(1).expand(3),
        torch.zeros(0, 2),
        torch.tensor([1.5], dtype=torch.bfloat16),
        np.arange(4, dtype=np.int16)[::-1],
        np.array(["ox", "cart"]),
        {"b": torch.tensor(True), "a": [np.ones(2), (torch.ones(1),)], "tag": "x", "none": None},
        Cell(torch.zeros(2), torch.ones(3)),
        Memory(torch.ones(2)),
        TensorDict({"h": torch.ones(2)}, []),
    ],
    ids=lambda initial: type(initial).__name__,
)
def test_any_tree_of_arrays_is_kept_as_it_is(server, remote, initial, batch):
    server.define("peek", lambda state, x: (state, state), batch=batch, state=State(initial))
    session = remote.peek.open()
    for _ in range(2):
        assert_same(session(torch.ones(1)), initial)


@pytest.mark.parametrize(("dim", "shape"), [(0, (2, 3, 4)), (1, (3, 2, 4)), (-1, (3, 4, 2))])
def test_dim_is_where_the_rows_go(server, remote, dim, shape):
    initial = torch.arange(12.0).view(3, 4)

    @server.define("add", batch=full(2), state=State(initial, dim=dim))
    def add(state, x):
        assert state.shape == shape
        rows = state.movedim(dim, 0) + x[:, None, None]
        return rows.movedim(0, dim), rows

    sessions = {1: remote.add.open(), 10: remote.add.open()}
    for turn in (1, 2):
        futures = {x: session.submit(torch.tensor(x)) for x, session in sessions.items()}
        assert all(future.result().equal(initial + turn * x) for x, future in futures.items())


@BATCHINGS
def test_the_state_shares_no_memory_with_the_program(server, remote, batch):
    initial, kept = torch.zeros(2), []

    @server.define("add", batch=batch, state=State(initial))
    def add(state, x):
        kept.append(state.add_(x))
        return state, state.clone()

    initial.fill_(99)
    session = remote.add.open()
    assert session(torch.ones(2)).tolist() == [1, 1]
    eventually(lambda: not server.stats()["functions"]["add"]["running"])
    assert session(torch.ones(2)).tolist() == [2, 2]
    kept[0].fill_(99)
    assert session(torch.ones(2)).tolist() == [3, 3]
    session.reset()
    assert session(torch.ones(2)).tolist() == [1, 1]


def test_many_sessions_of_a_large_state_stay_apart(server, remote):
    @server.define("swap", batch=Batching(16), state=State(torch.zeros(25_000)))
    def swap(state, x):
        return x[:, None].expand_as(state), state[:, [0, -1]]

    sessions = [remote.swap.open() for _ in range(40)]
    results([session.submit(torch.tensor(float(n))) for n, session in enumerate(sessions)])
    old = results([session.submit(torch.tensor(0.0)) for session in reversed(sessions)])
    assert [pair.tolist() for pair in reversed(old)] == [[n, n] for n in range(40)]


def test_numbers_become_arrays_in_a_batch_and_stay_plain_without(server, remote):
    def add(state, x):
        return {"n": state["n"] + 1, "pair": state["pair"]}, state

    server.define("batched", add, batch=Batching(4), state=State({"n": 0, "pair": [0.5, 1.0]}))
    server.define("plain", add, state=State({"n": 0, "pair": [0.5, 1.0]}))
    batched, plain = remote.batched.open(), remote.plain.open()
    for n in range(2):
        state = batched(torch.ones(1))
        assert (state["n"].item(), state["pair"].tolist()) == (n, [0.5, 1.0])
        assert_same(plain(0), {"n": n, "pair": [0.5, 1.0]})


def test_a_state_with_no_arrays_and_no_batch_may_change_its_form(server, remote):
    @server.define("append", state=State([]))
    def append(items, item):
        items.append(item)
        assert item != "bad"
        return items, items

    session, other = remote.append.open(), remote.append.open()
    assert session("a") == ["a"]
    assert session.submit("bad").exception().type_name == "AssertionError"
    assert session({"b": 2}) == ["a", {"b": 2}]
    assert other(1) == [1]


def test_arguments_by_name_and_defaults_follow_the_state(server, remote):
    @server.define("add", batch=Batching(4), state=State(0))
    def add(total, x, *more, scale=1):
        total = total + scale * (x + sum(more))
        return total, total

    session, one = remote.add.open(), torch.tensor(1)
    assert [session(one), session(x=one, scale=10), session(one, one, one)] == [1, 11, 14]
    with pytest.raises(oxcart.Error):
        session(one, total=one)
    assert session(one) == 15


def test_a_module_and_padded_arguments_work_with_a_state(server, remote):
    class Total(torch.nn.Module):
        def forward(self, total, ids):
            total = total + ids.data.sum(1)
            return Cell(total, total)

    server.define("add", Total(), batch=full(2, pad={"ids": oxcart.Pad()}), state=State(0))
    sessions = remote.add.open(), remote.add.open()
    for turn in (1, 2):
        ids = torch.ones(2, dtype=torch.long), torch.ones(5, dtype=torch.long)
        futures = [session.submit(row) for session, row in zip(sessions, ids, strict=True)]
        assert results(futures) == [2 * turn, 5 * turn]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("state", ["array", "object"])
def test_fillers_and_isolated_errors_never_advance_a_state_twice(server, remote, state, is_async):
    def on_arrays(state, number):
        assert (state.copy_(mix(state, number)) >= 0).all() and (number >= 0).all()
        return state, state

    def on_objects(boxes, number):
        for box, own in zip(boxes, number.tolist(), strict=False):
            box[0] = mix(box[0], own)
        assert (number >= 0).all()
        return boxes, Each(box[0] for box in boxes)

    plain = on_arrays if state == "array" else on_objects

    async def awaiting(state, number):
        return plain(state, number)

    server.define(
        "mix",
        awaiting if is_async else plain,
        batch=full(5, sizes=(3, 8), isolate_errors=True),
        state=State(START if state == "array" else lambda: [START]),
    )
    rng, sessions = random.Random(0), {remote.mix.open(): [] for _ in range(5)}
    for _ in range(8):
        numbers = [rng.choice([-1, 1, 2, 3]) for _ in sessions]
        futures = [s.submit(torch.tensor(n)) for s, n in zip(sessions, numbers, strict=True)]
        for future, number, taken in zip(futures, numbers, sessions.values(), strict=True):
            if number < 0:
                assert future.exception().type_name == "AssertionError"
            else:
                taken.append(number)
                assert future.result() == serial(taken)[-1]


def test_a_row_that_fails_in_an_each_keeps_its_state_while_the_others_advance(server, remote):
    @server.define("add", batch=full(2), state=State(0))
    def add(total, x):
        total = total + x
        return total, Each(ValueError("big") if n > 10 else n for n in total.tolist())

    one, other = remote.add.open(), remote.add.open()
    failed, passed = one.submit(torch.tensor(99)), other.submit(torch.tensor(1))
    assert (failed.exception().message, passed.result()) == ("big", 1)
    assert results([session.submit(torch.tensor(2)) for session in (one, other)]) == [2, 3]


class Notebook:
    """It can be neither sent nor copied."""

    def __init__(self):
        self.lock, self.lines = threading.Lock(), []


@pytest.mark.parametrize("mode", [None, "stack", "cat"])
def test_an_object_is_passed_as_it_is_and_freed_with_its_session(server, remote, mode):
    made = []

    def make():
        made.append(weakref.ref(notebook := Notebook()))
        return notebook

    def write(state, x):
        assert isinstance(state, Each if mode else Notebook)
        (notebook,) = state if mode else [state]
        notebook.lines.append(x)
        assert x.all()
        return state, Each([len(notebook.lines)]) if mode else len(notebook.lines)

    server.define("write", write, batch=mode and Batching(4, mode=mode), state=State(make))
    session = remote.write.open(rows=2 if mode == "cat" else 1)
    assert [session(torch.ones(2)) for _ in range(2)] == [1, 2]
    assert session.submit(torch.zeros(2)).exception()
    assert (session(torch.ones(2)), len(made)) == (4, 1)
    session.reset()
    assert (session(torch.ones(2)), len(made)) == (1, 2)
    session.close()
    eventually(lambda: not any(reference() for reference in made))


@BATCHINGS
def test_a_handler_may_replace_an_object_with_any_other(server, remote, batch):
    kinds = [Notebook(), {"x": torch.ones(1)}, None, ValueError("kept"), torch.ones(2), (1, 2)]

    @server.define("swap", batch=batch, state=State(lambda: kinds[-1]))
    def swap(state, index):
        is_last = (state[0] if batch else state) is kinds[index - 1]
        return Each([kinds[index]]) if batch else kinds[index], is_last

    session = remote.swap.open()
    assert [session(index) for index in range(len(kinds))] == [True] * len(kinds)


@BATCHINGS
def test_a_factory_that_raises_fails_the_call_and_is_tried_again(server, remote, batch):
    values = [0, 1]
    state = State(lambda: 1 // values.pop(0))
    server.define("peek", lambda state, x: (state, state), batch=batch, state=state)
    session = remote.peek.open()
    with pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        session(torch.ones(1))
    assert session(torch.ones(1)) == 1


SPOILERS = {
    "shape": (lambda s: ({**s, "b": s["b"][..., :1]}, 0), "'b'"),
    "dtype": (lambda s: ({**s, "b": s["b"].double()}, 0), "'b'.*float64"),
    "no array": (lambda s: ({**s, "b": None}, 0), "'b'"),
    "sparse": (lambda s: ({**s, "b": s["b"].to_sparse()}, 0), "'b'"),
    "missing leaf": (lambda s: ({"a": s["a"]}, 0), "'b'"),
    "extra leaf": (lambda s: ({**s, "c": s["a"]}, 0), "'c'"),
    "no pair": (lambda s: s, r"\(state, result\)"),
    "nothing": (lambda s: None, r"\(state, result\)"),
    "a triple": (lambda s: (s, 0, 0), r"\(state, result\)"),
}


@BATCHINGS
@pytest.mark.parametrize("how", SPOILERS)
def test_a_state_that_does_not_fit_is_named_and_changes_nothing(server, remote, batch, how):
    spoil, message = SPOILERS[how]

    @server.define("step", batch=batch, state=State({"a": torch.zeros(2), "b": torch.zeros(3)}))
    def step(state, x, spoils=False):
        state = {"b": state["b"] + 1, "a": state["a"] + 1}
        return spoil(state) if spoils else (state, state["a"].sum(-1) + state["b"].sum(-1))

    session = remote.step.open()
    assert session(torch.ones(1)) == 5
    with pytest.raises(oxcart.BatchError, match=message) as caught:
        session(torch.ones(1), spoils=True)
    assert caught.value.may_have_run
    assert session(torch.ones(1)) == 10


@pytest.mark.parametrize(
    ("batch", "result", "error"),
    [
        (None, threading.Lock(), oxcart.EncodeError),
        (Batching(4), threading.Lock(), oxcart.EncodeError),
        (Batching(4), torch.zeros(3), oxcart.BatchError),
    ],
)
def test_a_result_that_is_refused_changes_nothing(server, remote, batch, result, error):
    @server.define("step", batch=batch, state=State(torch.tensor(0)))
    def step(n, x, spoils=False):
        return n + 1, result if spoils else n + 1

    session = remote.step.open()
    with pytest.raises(error):
        session(torch.ones(1), spoils=True)
    assert session(torch.ones(1)) == 1


def test_a_batch_of_objects_must_return_an_each_of_them(server, remote):
    server.define("step", lambda s, x: (Each([*s, *s]), x), batch=Batching(4), state=State(list))
    with pytest.raises(oxcart.BatchError, match="an Each of 1"):
        remote.step.open()(torch.ones(1))


def test_arguments_that_cannot_be_sent_leave_the_session_usable(server, remote):
    server.define("next", lambda n, x=None: (n + 1, n), state=State(0))
    session = remote.next.open()
    with pytest.raises(oxcart.EncodeError):
        session(threading.Lock())
    with pytest.raises(oxcart.RemoteError, match="TypeError"):
        session(1, 2)
    assert [session(), session()] == [0, 1]


@pytest.fixture
def totals(server, remote):
    state = State(0, max_sessions=4)
    server.define("add", lambda s, x: (s + x, s + x), batch=Batching(4, mode="cat"), state=state)
    return remote.add


@pytest.mark.parametrize("as_mask", [list, tuple, np.array, torch.tensor])
def test_a_mask_resets_its_rows(totals, as_mask):
    session, ones = totals.open(rows=3), torch.ones(3, dtype=torch.long)
    session.submit(ones)
    session.reset(as_mask([False, False, False]))
    session.submit(ones)
    session.reset(as_mask([True, False, False]))
    session.reset(as_mask([False, False, True]))
    assert session(ones).tolist() == [1, 3, 1]


def test_sessions_of_several_rows_are_never_split(totals):
    sessions = [totals.open(rows=rows) for rows in (3, 3, 4, 2)]
    futures = [[s.submit(torch.arange(s.rows)) for s in sessions] for _ in range(10)]
    for session, last in zip(sessions, futures[-1], strict=True):
        assert last.result().equal(10 * torch.arange(session.rows))


def test_wrong_rows_and_masks_are_refused_and_change_nothing(server, remote, totals):
    session = totals.open(rows=2)
    session(torch.tensor([1, 2]))
    for rows in (0, 1, 3, 9):
        with pytest.raises(oxcart.BatchError, match="rows"):
            session(torch.ones(rows, dtype=torch.long))
    for mask in ([], [True], [True] * 3):
        with pytest.raises(ValueError, match="mask"):
            session.reset(mask)
    for mask in ([0.5, 1], ["a", "b"], [2, 0]):
        with pytest.raises((TypeError, ValueError), match="mask"):
            session.reset(mask)
    assert session(torch.tensor([1, 2])).tolist() == [2, 4]

    for rows in (0, -1, 1.5, "2"):
        with pytest.raises((TypeError, ValueError), match="rows"):
            totals.open(rows=rows)
    with pytest.raises(oxcart.BatchError, match="max_size"):
        totals.open(rows=5)
    server.define("stacked", lambda s, x: (s, x), batch=Batching(4), state=State(0))
    with pytest.raises(oxcart.BatchError, match="cat"):
        remote.stacked.open(rows=2)


def test_the_rows_of_an_object_reset_only_together(server, remote):
    server.define("peek", lambda s, x: (s, x), batch=Batching(4, mode="cat"), state=State(list))
    session = remote.peek.open(rows=2)
    with pytest.raises(oxcart.BatchError, match="one object"):
        session.reset([True, False])
    session.reset([True, True])
    assert session(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"max_sessions": 0},
        {"max_sessions": 1.5},
        {"idle": 0},
        {"idle": -1},
        {"idle": math.nan},
        {"idle": "1"},
        {"dim": "1"},
        {"on_close": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        State(0, **options)


def test_a_bad_definition_is_refused_and_leaves_the_name_free(server):
    async def awaiting(*args):
        pass

    def keep(state, x):
        return state, x

    for fn, options, message in [
        (keep, {"state": torch.zeros(1)}, "State"),
        (keep, {"state": State(Notebook())}, "function that makes"),
        (keep, {"state": State(torch.eye(2).to_sparse())}, "function that makes"),
        (keep, {"state": State(torch.zeros(2), dim=2), "batch": Batching(2)}, "dim 2"),
        (lambda: 0, {"state": State(0), "batch": Batching(2)}, "first argument"),
        (lambda state: (yield), {"state": State(0)}, "generator"),
        (keep, {"state": State(0), "batch": Batching(2, values={"state": "each"})}, "parameter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            server.define("f", fn, **options)
    for options in ({"initial": awaiting}, {"initial": 0, "on_close": awaiting}):
        with pytest.raises(TypeError, match="async"):
            State(**options)
    with pytest.raises(TypeError):
        oxcart.batched()
    server.define("f", keep, state=State(0))


def test_one_state_may_serve_several_functions_and_sessions_cannot_be_copied(server, remote):
    state = State(0)
    for name in ("one", "other"):
        server.define(name, lambda n: (n + 1, n), state=state)
    one, other = remote.one.open(), remote.other.open()
    assert [one(), one(), other()] == [0, 1, 0]
    with pytest.raises(TypeError):
        copy.copy(one)


def test_a_session_keeps_a_peer_that_nothing_else_refers_to(server, address):
    server.define("next", lambda n: (n + 1, n), state=State(0))
    peer = oxcart.Peer()
    peer.connect(address)
    session = peer.remote("server").next.open()
    del peer
    gc.collect(0)
    assert [session(), session()] == [0, 1]
    del session
    eventually(lambda: server.stats()["functions"]["next"]["sessions"] == 0)
