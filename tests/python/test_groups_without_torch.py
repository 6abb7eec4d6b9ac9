"""Brokers, groups and reductions need only NumPy."""

import subprocess
import sys

import pytest
import torch
from support.compare import assert_same
from support.waiting import PATIENCE

FORBID_TORCH = "import sys; sys.modules['torch'] = None\n"

THREE_MEMBERS = f"""
import sys
import numpy as np
import oxcart

with oxcart.Peer("broker") as broker, oxcart.Peer() as second, oxcart.Peer() as third:
    oxcart.Broker(broker)
    address = broker.listen()
    for peer in (second, third):
        peer.connect(address)
    groups = [oxcart.Group(peer, "all", min_size=3) for peer in (broker, second, third)]
    rows = np.array([[0, 3, 1], [6, 0, 1], [3, 6, 1]])

    def reduce(op, dtype):
        trees = [{{"x": row.astype(dtype), "n": 1}} for row in rows]
        futures = [group.all_reduce(tree, op=op) for group, tree in zip(groups, trees)]
        return [future.result({PATIENCE})["x"] for future in futures]

    for dtype in np.int8, np.uint32, np.int64, np.float16, np.float32, np.float64:
        for op in "sum", "mean", "min", "max":
            typed = rows.astype(dtype)
            expected = typed.sum(0, dtype) if op == "sum" else getattr(typed, op)(0)
            for result in reduce(op, dtype):
                np.testing.assert_array_equal(result, expected, strict=True)
    for result in reduce(lambda a, b: {{"x": a["x"] * b["x"]}}, np.int64):
        np.testing.assert_array_equal(result, rows.prod(0))
print(sys.modules.get("torch"))
"""

WHAT_NEEDS_TORCH = """
import oxcart

with oxcart.Peer() as peer:
    for make in (
        lambda: oxcart.Group(peer, "gloo", backend="gloo"),
        lambda: oxcart.Accumulator(oxcart.Group(peer, "ring"), None, None),
    ):
        try:
            make()
        except ImportError as error:
            print(error)
"""

JOINER = f"""
import numpy as np
import oxcart

with oxcart.Peer() as peer:
    peer.connect(sys.argv[1])
    group = oxcart.Group(peer, sys.argv[2], min_size=2)
    print(repr(group.all_reduce(np.ones(2, np.float32)).result({PATIENCE})))
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=2 * PATIENCE
    ).stdout


@pytest.mark.parametrize("prelude", [FORBID_TORCH, ""], ids=["missing", "installed"])
def test_numpy_is_reduced_and_torch_is_not_imported(prelude):
    assert run(prelude + THREE_MEMBERS) == "None\n"


def test_what_needs_torch_says_how_to_install_it():
    assert run(FORBID_TORCH + WHAT_NEEDS_TORCH).count("pip install 'oxcart[torch]'") == 2


def test_a_member_without_torch_reduces_with_one_that_has_it(club):
    total = club.join("tensors", backend="auto", min_size=2).all_reduce(torch.tensor([1.0, 2.0]))
    printed = run(FORBID_TORCH + JOINER, club.address, club.name)
    assert printed == "array([2., 3.], dtype=float32)\n"
    assert_same(total.result(PATIENCE), torch.tensor([2.0, 3.0]))
