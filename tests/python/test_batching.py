"""Which calls share a batch, and when it runs."""

import functools
import math
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS, DTYPES, Point, Sample, patterned
from support.service import Gate
from support.waiting import (
    MOMENT,
    PATIENCE,
    PROMPT,
    eventually,
    in_threads,
    results,
    wait_until_queued,
)
from tensordict import TensorDict

import oxcart

t = torch.tensor


def test_calls_are_stacked_on_a_new_first_dim(serve_model):
    model = serve_model(lambda x: {"sum": x["frame"].sum((1, 2)), "id": x["id"]})
    calls = [{"frame": torch.full((2, 3), index), "id": t(index)} for index in range(3)]
    replies = results(model.submit_together(*calls))
    assert_same(replies, [{"sum": t(6 * index), "id": t(index)} for index in range(3)])
    frames = torch.arange(3).view(3, 1, 1).expand(3, 2, 3)
    assert_same(model.batches, [{"frame": frames, "id": t([0, 1, 2])}])


def test_callers_in_a_batch_may_be_different_peers(server, address, serve_model, make_peer):
    model = serve_model(max_size=3, max_wait=math.inf)
    futures = []
    for index, name in enumerate("abc"):
        wait_until_queued(server, "model", index)
        peer = make_peer(name, transport="tcp" if index else "auto")
        peer.connect(address)
        futures.append(peer.submit("server", "model", t(index)))
    assert results(futures) == [0, 1, 2]
    [context] = model.contexts
    assert (context.callers, context.rows, context.rows_per_call) == (["a", "b", "c"], 3, [1, 1, 1])


def test_a_lone_caller_is_served_at_once_by_default(serve_model):
    model = serve_model(max_size=256)
    assert model.remote.submit(t(1)).result(PROMPT) == 1
    assert_same(model.batches, [t([1])])


def test_busy_callers_get_full_batches_by_default(serve_model):
    model = serve_model(max_size=4)
    assert results(model.submit_together(*torch.arange(10))) == list(range(10))
    assert_same(model.batches, list(torch.arange(10).split(4)))


def test_a_partial_batch_runs_after_max_wait(serve_model):
    model = serve_model(max_wait=0.2)
    start = time.monotonic()
    assert model.remote(t(1)) == 1
    assert 0.2 <= time.monotonic() - start < PROMPT


def test_max_wait_counts_from_the_oldest_call(serve_model):
    model = serve_model(max_size=10_000, max_wait=0.2)
    oldest = model.remote.submit(t(0))
    deadline = time.monotonic() + PROMPT
    while not oldest.done():
        assert time.monotonic() < deadline, "newer calls keep putting the batch off"
        model.remote.submit(t(1))
        time.sleep(0.01)
    assert oldest.result() == 0


def test_an_infinite_max_wait_gives_only_full_batches(serve_model):
    model = serve_model(max_size=3, max_wait=math.inf)
    futures = [model.remote.submit(t(index)) for index in range(5)]
    assert results(futures[:3]) == [0, 1, 2]
    with pytest.raises(oxcart.Timeout):
        futures[3].result(MOMENT)
    assert model.remote(t(5)) == 5
    assert_same(model.batches, [t([0, 1, 2]), t([3, 4, 5])])


def test_nothing_but_max_size_caps_a_batch(server, remote):
    batching = oxcart.Batching(256, max_wait=PATIENCE)
    server.define("size", lambda x: len(x), batch=batching, workers=2)
    assert results([remote.size.submit(torch.zeros(4)) for _ in range(256)]) == [256] * 256
    assert server.stats()["functions"]["size"]["closed_by"]["full"] == 1


def test_a_batch_that_flow_control_would_never_let_fill_is_not_silent(make_peer):
    limits = oxcart.Limits(max_queued_bytes=1 << 20)
    server, client = make_peer("server", limits=limits), make_peer()
    server.define("size", lambda x: len(x), batch=oxcart.Batching(64, max_wait=math.inf))
    server.define("ping", lambda: None)
    client.connect(server.listen())
    client.call("server", "ping")
    size = client.remote("server", timeout=0.5).size
    first = size.submit(torch.zeros(1 << 17))
    with suppress(oxcart.Overloaded):  # Its deadline comes just after the first call's.
        size.submit(torch.zeros(1 << 17))
    with pytest.raises(oxcart.Timeout, match="max_queued_bytes"):
        first.result()


ODD_ONES = {
    "shape": (torch.zeros(4), torch.zeros(5)),
    "broadcastable": (torch.zeros(4), torch.zeros(1)),
    "rank": (torch.zeros(4), torch.zeros(1, 4)),
    "dtype": (torch.zeros(4), torch.zeros(4, dtype=torch.int32)),
    "numpy": (torch.zeros(4), np.zeros(4, np.float32)),
    "layout": (torch.ones(4), torch.ones(4).to_sparse()),
    "length": ([t(0)], [t(0), t(0)]),
    "keys": ({"a": t(0)}, {"b": t(0)}),
    "container": ((t(0), t(0)), Point(t(0), t(0))),
    "plain-for-array": ([t(0), t(0)], [t(0), None]),
}


@pytest.mark.parametrize(("usual", "odd"), ODD_ONES.values(), ids=ODD_ONES)
def test_an_odd_call_gets_a_batch_of_its_own(serve_model, usual, odd):
    model = serve_model()
    assert_same(results(model.submit_together(usual, odd, usual)), [usual, odd, usual])
    assert [context.rows for context in model.contexts] == [2, 1]


def test_an_odd_call_cannot_fail_the_rest(serve_model):
    model = serve_model(lambda x: x @ torch.ones(4))
    first, odd, last = model.submit_together(torch.ones(4), torch.ones(5), torch.ones(4))
    assert results([first, last]) == [4, 4]
    assert odd.exception().type_name == "RuntimeError"


def test_a_rare_shape_is_not_starved_by_a_common_one(serve_model):
    model = serve_model(max_size=2)
    common = [torch.zeros(4)] * 10
    results(model.submit_together(*common[:2], torch.zeros(5), *common[2:]))
    assert model.batches[1].shape == (1, 5)


def test_dicts_are_matched_by_key(serve_model):
    model = serve_model()
    first = {"a": t(1), "b": {"c": t(2), "d": t(3)}}
    second = {"b": {"d": t(30), "c": t(20)}, "a": t(10)}
    assert results(model.submit_together(first, second)) == [first, second]
    assert_same(model.batches, [{"a": t([1, 10]), "b": {"c": t([2, 20]), "d": t([3, 30])}}])


def test_containers_keep_their_types(serve_model):
    model = serve_model()
    calls = [Sample(Point(t(index), [t(-index)]), "label") for index in range(2)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [Sample(Point(t([0, 1]), [t([0, -1])]), "label")])


def test_tensordicts_gain_and_lose_a_batch_dim(serve_model):
    model = serve_model()
    calls = [TensorDict({"x": torch.full((2, 3), index)}, [2]) for index in range(3)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [torch.stack(calls)])


def test_numpy_callers_are_batched_as_numpy(serve_model):
    model = serve_model()
    calls = [np.full((2, 3), index, np.uint16).T for index in range(3)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [np.stack(calls)])


def test_every_dtype_is_batched(serve_model):
    model = serve_model()
    batch = [patterned((2, 3), dtype) for dtype in DTYPES]
    calls = [[leaf[row] for leaf in batch] for row in range(2)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [batch])


def test_sparse_calls_make_a_sparse_batch(serve_model):
    model = serve_model()
    dense = torch.stack([torch.eye(3), torch.zeros(3, 3), torch.ones(3, 3)])
    calls = [row.to_sparse() for row in dense]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [dense.to_sparse()])


@pytest.mark.parametrize(
    "case", ["csr", "nested-strided", "nested-jagged", "quantized-per-channel"]
)
def test_a_leaf_that_cannot_be_batched_is_named(serve_model, case):
    model = serve_model()
    with pytest.raises(oxcart.BatchError, match=r"x\.odd"):
        model.remote({"odd": CORPUS[case]()})
    assert model.remote(t(1)) == 1


def test_arguments_are_bound_to_the_handlers_signature(server, remote):
    @server.define("f", batch=oxcart.Batching(4, max_wait=math.inf))
    def f(tokens, mask, scale=2, *, shift=0):
        return (tokens - mask) * scale + shift

    futures = [
        remote.f.submit(t(10), t(1)),
        remote.f.submit(t(20), mask=t(2)),
        remote.f.submit(mask=t(3), tokens=t(30), shift=0),
        remote.f.submit(t(40), t(4), 2),
    ]
    assert results(futures) == [18, 36, 54, 72]


def test_variadic_arguments_are_batched(server, remote):
    @server.define("f", batch=oxcart.Batching(2, max_wait=math.inf))
    def f(first, /, *rest, **named):
        return first, rest, named

    futures = [
        remote.f.submit(t(1), t(2), a=t(3), first=t(4)),
        remote.f.submit(t(5), t(6), first=t(8), a=t(7)),
    ]
    assert results(futures) == [(1, (2,), {"a": 3, "first": 4}), (5, (6,), {"a": 7, "first": 8})]


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "tokens"),
        ((t(1),), {"tokens": t(1)}, "tokens"),
        ((t(1),), {"surplus": 1}, "surplus"),
        ((t(1), t(2)), {}, "positional"),
    ],
    ids=["missing", "twice", "unknown", "too-many"],
)
def test_a_call_that_does_not_fit_the_signature_fails_alone(server, remote, args, kwargs, cause):
    server.define("f", lambda tokens: tokens, batch=oxcart.Batching(2, max_wait=math.inf))
    waiting = remote.f.submit(t(1))
    with pytest.raises(oxcart.Error, match=cause):
        remote.f(*args, **kwargs)
    assert [remote.f(t(2)), waiting.result()] == [2, 1]


def test_a_handler_may_keep_its_inputs(serve_model):
    model = serve_model(lambda x: None, max_size=2, max_wait=math.inf)
    rows = torch.arange(100.0).view(100, 1).expand(100, 5000)
    for pair in rows.split(2):
        results([model.remote.submit(row) for row in pair])
    assert_same(model.batches, list(rows.split(2)))


def test_a_handler_may_keep_just_a_view_of_its_inputs(server, remote):
    kept = []
    server.define("keep", lambda x: kept.append(x[0, :2].numpy()), batch=oxcart.Batching(4))
    for index in range(50):
        remote.keep(torch.full((100,), index))
    assert_same(kept, [np.full(2, index) for index in range(50)])


def test_workers_run_several_batches_at_once(server, remote):
    everyone = threading.Barrier(3, timeout=PATIENCE)

    @server.define("meet", batch=oxcart.Batching(2, max_wait=math.inf), workers=3)
    def meet(x):
        everyone.wait()
        return x

    assert results([remote.meet.submit(t(index)) for index in range(6)]) == list(range(6))


@pytest.mark.parametrize("max_wait", [None, 0, 0.001])
def test_many_callers_of_many_shapes_get_their_own_replies(server, remote, max_wait):
    batching = oxcart.Batching(4, max_wait=max_wait, sizes=(2, 4))
    server.define("negate", lambda x: -x, batch=batching, workers=2)

    def converse(thread):
        for step in range(100):
            x = torch.full((step % 3 + 1,), 1000 * thread + step)
            assert_same(remote.negate(x), -x)

    in_threads(8, converse)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_size": 0}, "max_size"),
        ({"max_size": -1}, "max_size"),
        ({"max_wait": -1.0}, "max_wait"),
        ({"max_wait": math.nan}, "max_wait"),
        ({"mode": "pile"}, "pile"),
        ({"values": "all"}, "all"),
        ({"values": {"x": "all"}}, "all"),
        ({"values": {"typo": "each"}}, "typo"),
        ({"sizes": (0, 8)}, "sizes"),
        ({"sizes": (2, 4)}, "sizes"),
        ({"device": "meta"}, "meta"),
    ],
)
def test_bad_or_conflicting_options_are_reported_at_setup(server, options, cause):
    with pytest.raises(ValueError, match=cause):
        server.define("f", lambda x: x, batch=oxcart.Batching(**{"max_size": 8, **options}))


@pytest.mark.parametrize("option", ["max_size", "max_wait", "mode", "values", "sizes"])
def test_an_option_of_the_wrong_type_is_a_type_error(server, option):
    with pytest.raises(TypeError):
        server.define("f", lambda x: x, batch=oxcart.Batching(**{"max_size": 8, option: object()}))


def test_a_decorator_may_supply_an_argument(server, remote):
    def scale(factor, x):
        return factor * x

    server.define("f", functools.wraps(scale)(lambda x: scale(3, x)), batch=oxcart.Batching(2))
    assert remote.f(t(2)) == 6


def test_calls_that_a_worker_must_decode_are_batched_refused_and_cancelled(server, remote):
    rows = [[torch.full((1000,), float(call))] * 100 for call in range(3)]
    gate = Gate()
    server.define("first", lambda x: gate.hold() or x[0], batch=oxcart.Batching(8))
    futures = [remote.first.submit(rows[0])]
    eventually(lambda: gate.started)
    futures += [remote.first.submit(row) for row in rows[1:]]
    misnamed, cancelled = remote.first.submit(y=rows[0]), remote.first.submit(rows[0])
    wait_until_queued(server, "first", 4)
    cancelled.cancel()
    wait_until_queued(server, "first", 3)
    gate.open()
    assert_same(results(futures), [row[0] for row in rows])
    assert misnamed.exception().type_name == "TypeError"
    assert server.stats()["functions"]["first"]["batch_sizes"] == {1: 1, 2: 1}
