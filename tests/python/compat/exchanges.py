"""One exchange of each kind, between a peer named "broker" and one named "guest".

Either side may be run by an earlier release, so this uses only what the first release has. The
recordings depend on it: add exchanges, and change none.
"""

import json
import math
import operator
import tempfile
import time
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import oxcart

PATIENCE = 30.0

Point = namedtuple("Point", "x y")


@dataclass
class Sample:
    data: object
    label: object


def small_trees():
    grid = torch.arange(6.0).view(2, 3)
    return [
        [None, True, -7, 2**70, 0.5, math.inf, 1 + 2j, "żółć", b"\0\xff"],
        {"a": (), 2: [], (1, "b"): OrderedDict(z=1, y=2), None: {}},
        Point(grid, Sample(grid.t(), "cat")),
        [grid.to(dtype) for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16)],
        [np.arange(3, dtype=">i4"), np.float64(0.25), np.array(["ab", "c"])],
        [grid.to_sparse(), grid.to_sparse_csr(), grid.shape, grid.max(0)],
        torch.nn.BatchNorm1d(2).state_dict(),
    ]


def serve_calls(peer):
    peer.define("echo", lambda *args, **kwargs: (args, kwargs))
    peer.define("invert", partial(operator.truediv, 1))  # Its traceback names no file.


def make_calls(peer):
    remote = peer.remote("broker")
    for tree in small_trees() * 2:  # The second time, a schema is known by its slot.
        assert repr(remote.echo(tree, key=1)) == repr(((tree,), {"key": 1}))
    for count in (8_000, 100_000):  # A block, and a message in pieces.
        tensor = torch.arange(count, dtype=torch.int32) % 7
        assert torch.equal(remote.echo(tensor)[0][0], tensor)
    with pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        remote.invert(0)
    with pytest.raises(oxcart.NoSuchFunction):
        remote.absent()


def serve_batches(peer):
    def name_rows(x, name):
        return {"y": 2 * x, "name": oxcart.Each(text.upper() for text in name)}

    full = {"max_wait": math.inf, "values": "each"}
    peer.define("stack", name_rows, batch=oxcart.Batching(2, **full))
    peer.define("cat", lambda x: x + 1, batch=oxcart.Batching(2, mode="cat"))


def call_batches(peer):
    remote = peer.remote("broker")
    futures = [remote.stack.submit(torch.tensor(x), name) for x, name in ((1, "a"), (2, "b"))]
    assert [future.result() for future in futures] == [{"y": 2, "name": "A"}, {"y": 4, "name": "B"}]
    assert remote.cat(torch.arange(5)).tolist() == [1, 2, 3, 4, 5]


def publish(peer):
    peer.publish("weights", {"w": torch.arange(8000.0) % 3, "step": 7}, version=5)


def subscribe(peer):
    weights = peer.subscribe("broker", "weights")
    version, value = weights.wait(newer_than=0, timeout=PATIENCE)
    assert (version, value["step"]) == (5, 7)
    assert torch.equal(value["w"], torch.arange(8000.0) % 3)
    return weights  # If it closed now, it might never send its next poll.


def inspect(peer):
    stats = peer.call("broker", "oxcart/stats/inspector")
    assert (stats["name"], stats["functions"]["invert"]["calls"]) == ("broker", 0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with oxcart.trace(peer, path, others=["broker"]):
            assert peer.call("broker", "invert", 4) == 0.25
        assert "handler" in {event["name"] for event in json.loads(path.read_text())["traceEvents"]}


def found_group(peer, backend="oxcart"):
    broker = oxcart.Broker(peer)
    group = oxcart.Group(peer, "all", backend=backend)
    group.wait(1, PATIENCE)
    return broker, group


def join_group(peer, backend="oxcart"):
    return oxcart.Group(peer, "all", backend=backend)


def reduce(group, value):
    """The founder gives 1, and the guest 2."""
    group.wait(2, PATIENCE)
    assert group.members == ["broker", "guest"]
    tree = {"x": torch.full((4,), float(value)), "n": value}
    for op, expected in ("sum", 3), ("mean", 1.5), ("min", 1), ("max", 2):
        result = group.all_reduce(tree, op=op, key=op).result(PATIENCE)
        assert (result["x"].tolist(), result["n"]) == ([expected] * 4, expected)
    assert group.all_reduce([value], op=lambda a, b: a + b).result(PATIENCE) == [1, 2]


def train(group, value):
    """The gradients are 1 and 2. The guest takes the founder's weight, so its first is dropped."""
    group.wait(2, PATIENCE)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    accumulator = oxcart.Accumulator(group, model, optimizer)
    deadline = time.monotonic() + PATIENCE
    while accumulator.version < 2:
        assert time.monotonic() < deadline
        model(torch.tensor([float(value)])).sum().backward()
        accumulator.step(1)
    assert model.weight.item() == 1 - 0.25 * 1 - 0.25 * (0.5 * 1 + 1.5), model.weight


@dataclass
class Exchange:
    """The host runs `prepare` before it is dialled, and gives the result to `host`."""

    prepare: object
    guest: object
    host: object = lambda prepared: None


def in_group(work, backend="oxcart"):
    def guest(peer):
        group = join_group(peer, backend)
        work(group, 2)
        return group  # Or it would leave before the host has seen the end.

    return Exchange(lambda peer: found_group(peer, backend), guest, lambda own: work(own[1], 1))


EXCHANGES = {
    "calls": Exchange(serve_calls, make_calls),
    "batches": Exchange(serve_batches, call_batches),
    "topics": Exchange(publish, subscribe),
    "inspection": Exchange(serve_calls, inspect),
    "reductions": in_group(reduce),
    "accumulator": in_group(train),
}
# Gloo's sockets cannot be recorded, and with an earlier release "auto" may mean Gloo.
LIVE_EXCHANGES = EXCHANGES | {"auto": in_group(reduce, "auto")}
