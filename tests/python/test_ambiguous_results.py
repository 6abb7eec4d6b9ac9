"""No caller of a batched function gets another's answers."""

import asyncio
import math
from collections import Counter, UserDict, deque
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import Point, Sample
from support.moolib import linked_pair
from support.waiting import PATIENCE, eventually, results

import oxcart
from oxcart import Each

TEXTS = ["ab", "cd", "ef"]
ROWS = torch.arange(9.0).view(3, 3)  # Square, so that a row has the length to be split again.


@pytest.fixture
def ask(server, remote):
    def submit(handler, calls=3):
        server.define("f", handler, batch=oxcart.Batching(calls, max_wait=math.inf, values="each"))
        return [remote.f.submit(ROWS[i], TEXTS[i]) for i in range(calls)]

    return submit


def assert_refused(futures, path="the root"):
    for future in futures:
        with pytest.raises(oxcart.BatchError, match=rf"at {path}: .*oxcart\.Each.*oxcart\.Same"):
            future.result()


AMBIGUOUS = {
    "list": lambda x, text: [item.upper() for item in text],
    "tolist": lambda x, text: x.tolist(),
    "filtered": lambda x, text: [item for item in text if item > "b"],
    "empty": lambda x, text: [],
    "dicts": lambda x, text: [{"label": item} for item in text],
    "records": lambda x, text: [Point(item, 1) for item in text],
    "tuple": lambda x, text: tuple(x[:, 0].tolist()),
    "optional": lambda x, text: tuple(None if item == "ab" else item for item in text),
    "pairs": lambda x, text: tuple((item, 1) for item in text),
    "set": lambda x, text: set(text),
    "frozenset": lambda x, text: frozenset(text),
    "deque": lambda x, text: deque(text),
    "by-row": lambda x, text: dict(enumerate(text)),
    "by-path": lambda x, text: {Path(item): 1 for item in text},
    "by-text": lambda x, text: {item: {"score": 1} for item in text},
    "counter": lambda x, text: Counter(text),
    "rows": lambda x, text: list(x),
    "unbind": lambda x, text: (2 * x).unbind(),
    "numpy-rows": lambda x, text: list(x.numpy()),
    "rows-in-dicts": lambda x, text: [{"text": t, "x": r} for t, r in zip(text, x, strict=True)],
    "texts-beside-an-array": lambda x, text: (x, *text),
    "texts-beside-new-rows": lambda x, text: [(t, 2 * r) for t, r in zip(text, x, strict=True)],
    "texts-in-a-longer-tuple": lambda x, text: ("texts", *text),
    "rows-by-text": lambda x, text: dict(zip(text, x, strict=True)),
}


@pytest.mark.parametrize("answer", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_what_may_hold_an_answer_for_each_call_is_refused(ask, answer):
    assert_refused(ask(answer))


@pytest.mark.parametrize(
    ("answer", "path"),
    [
        (lambda x, text: {"x": x, "out": {"labels": list(text)}}, "out.labels"),
        (lambda x, text: (x, x.tolist()), "1"),
        (lambda x, text: [Each(text), list(text)], "1"),
        (lambda x, text: tuple(zip(*x[:, :2].tolist(), strict=True)), "0"),
        (lambda x, text: Sample(x, list(text)), "label"),
        (lambda x, text: UserDict(ids=x.tolist()), "ids"),
        (lambda x, text: list(x[:, :2]), None),
        (lambda x, text: list(x[:, 0]), None),
    ],
)
def test_it_is_refused_at_any_depth(ask, answer, path):
    assert_refused(ask(answer), f"'{path}'" if path else "(the root|'0')")


@pytest.mark.parametrize("collect", [list, tuple])
def test_it_is_refused_in_a_batch_of_one(ask, collect):
    assert_refused(ask(lambda x, text: collect(text), calls=1))


def test_a_dict_by_the_callers_names_is_refused(server, address, make_peer):
    batch = oxcart.Batching(2, max_wait=math.inf)
    server.define("f", lambda x: dict.fromkeys(oxcart.context().callers, "secret"), batch=batch)
    callers = [make_peer(), make_peer()]
    for caller in callers:
        caller.connect(address)
    assert_refused([caller.submit("server", "f", ROWS) for caller in callers])


def test_what_is_not_ambiguous_needs_no_marker(ask):
    def answer(x, text):
        return {
            "layers": [x, x + 1, x + 2],
            "columns": x.unbind(1),
            "pair": (x, "ok"),
            "words": np.array(text),
            "about": {"version": 3, "ab": Point(1, 2), "shape": x.shape, "none": (), "empty": {}},
            "lone": {"ab": True},
            "records": (("ok", 1, None), (640, 480), (0, 0, 0), ()),
        }

    for i, reply in enumerate(results(ask(answer))):
        x = ROWS[i]
        about = {"version": 3, "ab": Point(1, 2), "shape": ROWS.shape, "none": (), "empty": {}}
        expected = {"layers": [x, x + 1, x + 2], "columns": x.unbind(), "pair": (x, "ok")}
        expected |= {"words": np.str_(TEXTS[i]), "about": about, "lone": {"ab": True}}
        expected |= {"records": (("ok", 1, None), (640, 480), (0, 0, 0), ())}
        assert_same(reply, expected)


def test_a_record_is_not_refused_once_a_batch_has_its_length(serve_model):
    def answer(x):
        first, second = torch.stack([x, x + 1])
        return {"size": (640, 480), "heads": (first, second)}

    model = serve_model(answer)
    for calls in 1, 2, 3, 2:
        replies = results(model.submit_together(*ROWS[:calls]))
        assert_same(replies, [{"size": (640, 480), "heads": (x, x + 1)} for x in ROWS[:calls]])
    assert list(map(len, model.batches)) == [1, 2, 3, 2]


@pytest.mark.parametrize("answer", [list, lambda x: tuple(x[:, 0].tolist())])
def test_what_is_built_by_call_never_passes_for_a_record(serve_model, answer):
    model = serve_model(answer)
    for calls in 2, 3, 1, 2, 3:
        for future in model.submit_together(*ROWS[:calls]):
            assert isinstance(future.exception(), oxcart.BatchError)


def test_a_same_goes_whole_to_every_caller(ask):
    whole = {"labels": TEXTS, "table": ROWS, "loss": torch.tensor(1.0), "tags": {1}, "none": []}

    def answer(x, text):
        return x, oxcart.Same(whole), oxcart.Same([oxcart.Same(1)]), Each(map(oxcart.Same, text))

    assert_same(results(ask(answer)), [(ROWS[i], whole, [1], TEXTS[i]) for i in range(3)])


def test_a_same_outside_a_batch_arrives_as_it_is(server, remote):
    server.define("f", lambda same: oxcart.Same([*same.value, 2]))
    assert remote.f(oxcart.Same([1])) == oxcart.Same([1, 2])


def test_a_call_that_is_split_gets_a_same_once(server, remote):
    batch = oxcart.Batching(2, mode="cat")
    server.define("f", lambda x: (x, oxcart.Same([ROWS.t(), ROWS.to_sparse(), "a"])), batch=batch)
    server.define("differs", lambda x: (x, oxcart.Same(x[:1])), batch=batch)
    server.define("listed", lambda x: x.tolist(), batch=batch)
    x = torch.arange(5)
    assert_same(remote.f(x), (x, [ROWS.t(), ROWS.to_sparse(), "a"]))
    with pytest.raises(oxcart.BatchError, match=r"cannot be joined.*'1'"):
        remote.differs(x)
    assert_refused([remote.listed.submit(x)])


def test_the_chunks_of_a_batch_may_each_compute_a_same(ask):
    def table():
        return {"table": ROWS + 1, "gaps": np.array([np.nan, 1]), "names": list(TEXTS)}

    run = oxcart.chunked(lambda x, text: (x, oxcart.Same(table())), 2)
    assert_same(results(ask(run)), [(x, table()) for x in ROWS])
    for differs in lambda x: x.sum(), lambda x: x.numpy(), lambda x: [0] * len(x):
        with pytest.raises(oxcart.BatchError, match="one chunk gave"):
            oxcart.chunked(lambda x, differs=differs: oxcart.Same(differs(x)), 2)(ROWS)


def test_pickle_hides_no_answers(make_peer):
    peer = make_peer("peer", allow_pickle=True)
    remote, batch = peer.remote("peer"), oxcart.Batching(2, max_wait=math.inf)
    peer.define("objects", lambda x: np.array([{}, {}]), batch=batch)
    assert_refused([remote.objects.submit(x) for x in ROWS[:2]])
    peer.define("mapping", lambda x: UserDict(x=x, ratio=oxcart.Same(Fraction(1, 3))), batch=batch)
    for x, future in [(x, remote.mapping.submit(x)) for x in ROWS[:2]]:
        assert_same(dict(future.result()), {"x": x, "ratio": Fraction(1, 3)})


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_moolib_batch_gives_no_caller_anothers_answers(is_dynamic):
    host, caller = linked_pair()
    queue = host.define_queue("f", batch_size=3, dynamic_batching=is_dynamic)

    def answered(answer):
        futures = [caller.async_("host", "f", *call) for call in zip(ROWS, TEXTS, strict=True)]
        eventually(lambda: len(queue._entries) == (3 if is_dynamic else 1))
        reply, (x, _), _ = asyncio.run(asyncio.wait_for(queue, PATIENCE))
        reply(answer(x))
        return [future.result(PATIENCE) for future in futures]

    for answer in (
        lambda x: {"x": x, "lists": x.tolist()},
        lambda x: x.numpy(),
        lambda x: set(x[0].tolist()),
        lambda x: dict(enumerate(TEXTS)),
        lambda x: UserDict(x=x),
        *([lambda x: dict.fromkeys(TEXTS, 1)] if is_dynamic else []),
    ):
        with pytest.raises(RuntimeError, match=r"oxcart\.Each.*oxcart\.Same"):
            answered(answer)
    marked = answered(lambda x: (Each(x.tolist()), oxcart.Same(TEXTS)))
    assert marked == [(x, TEXTS) for x in ROWS.tolist()]
