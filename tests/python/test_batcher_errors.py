"""What a Batcher refuses, and what it says."""

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS, Point

import oxcart
from oxcart import Batcher

t = torch.tensor

# name: (what the batch holds at "obs.x", what comes, what the error must mention)
MISFITS = {
    "shape": (torch.zeros(1, 3), torch.zeros(1, 4), ["(1, 3)", "(1, 4)"]),
    "broadcastable": (torch.zeros(1, 3), torch.zeros(1, 1), ["(1, 3)", "(1, 1)"]),
    "rank": (torch.zeros(1, 3), torch.zeros(1, 3, 7), ["(1, 3)", "(1, 3, 7)"]),
    "dtype": (torch.zeros(1), torch.zeros(1, dtype=torch.int64), ["float32", "int64"]),
    "numpy-dtype": (np.zeros(1, "f4"), np.zeros(1, "i4"), ["float32", "int32"]),
    "numpy-of-another-dtype": (torch.zeros(1), np.zeros(1), ["float32", "float64"]),
    "sparse-for-dense": (torch.ones(1), torch.ones(1).to_sparse(), ["sparse"]),
    "plain-for-array": (torch.zeros(1), None, ["none"]),
    "value": ("pong", "chess", ["pong", "chess"]),
    "value-type": (1, True, ["1", "true"]),
    "longer-list": ([t([0])], [t([0])] * 2, ["1", "2"]),
    "shorter-list": ([t([0])] * 2, [t([0])], ["1", "2"]),
    "extra-key": ({"a": t([0])}, {"a": t([0]), "bonus": t([0])}, ["bonus"]),
    "missing-key": ({"a": t([0]), "bonus": t([0])}, {"a": t([0])}, ["bonus"]),
    "container": ([1, 2], (1, 2), ["list", "tuple"]),
    "class": (Point(1, 2), (1, 2), ["point", "tuple"]),
}


def item(number, x):
    """The odd leaf comes between two good ones, so that a half-made copy would show."""
    return {"head": t([number]), "obs": {"x": x}, "tail": t([number])}


@pytest.mark.parametrize("add", [Batcher.stack, Batcher.cat], ids=["stack", "cat"])
@pytest.mark.parametrize(("usual", "odd", "mentions"), MISFITS.values(), ids=MISFITS)
def test_a_misfit_is_described_and_leaves_the_batch_as_it_was(add, usual, odd, mentions):
    batcher, undisturbed = Batcher(2), Batcher(2)
    add(batcher, item(1, usual))
    with pytest.raises(oxcart.BatchError, match=r"obs\.x") as error:
        add(batcher, item(-1, odd))
    for mention in mentions:
        assert mention in str(error.value).lower()
    assert batcher.empty()

    add(batcher, item(2, usual))
    for number in (1, 2):
        add(undisturbed, item(number, usual))
    assert_same(batcher.get(timeout=0), undisturbed.get(timeout=0))


def test_an_error_gives_the_index_of_the_item():
    batcher = Batcher(20)
    for _ in range(17):
        batcher.stack(torch.zeros(3))
    with pytest.raises(oxcart.BatchError, match=r"\b17\b"):
        batcher.stack(torch.zeros(4))


@pytest.mark.parametrize("order", [("stack", "cat"), ("cat", "stack")])
def test_stack_and_cat_cannot_share_a_batch(order):
    batcher = Batcher(4)
    first, second = (getattr(batcher, name) for name in order)
    first(torch.ones(1))
    with pytest.raises(oxcart.BatchError, match=r"stack.*cat|cat.*stack"):
        second(torch.ones(1))
    batcher.flush()
    assert batcher.get().numel() == 1


def test_a_misfit_that_would_overflow_finishes_nothing():
    batcher = Batcher(2)
    batcher.cat(torch.zeros(1, 3))
    with pytest.raises(oxcart.BatchError):
        batcher.cat(torch.zeros(9, 4))
    assert batcher.empty()


def test_the_leaves_of_an_item_must_agree_on_its_length():
    batcher = Batcher(4)
    with pytest.raises(oxcart.BatchError, match="reward"):
        batcher.cat({"obs": torch.zeros(2), "reward": torch.zeros(3)})
    batcher.cat(torch.zeros(4))
    assert_same(batcher.get(timeout=0), torch.zeros(4))


def test_cat_needs_an_array_to_take_a_length_from():
    with pytest.raises(oxcart.BatchError, match=r"array|tensor"):
        Batcher(4).cat({"step": 1})


@pytest.mark.parametrize(("name", "dim"), [("stack", 2), ("stack", -3), ("cat", 1), ("cat", -2)])
def test_a_leaf_without_the_dim_is_named(name, dim):
    with pytest.raises(oxcart.BatchError, match="reward"):
        getattr(Batcher(4, dim=dim), name)({"obs": torch.zeros(2, 2, 2), "reward": torch.zeros(2)})


@pytest.mark.parametrize(
    "case", ["csr", "nested-strided", "nested-jagged", "quantized-per-channel"]
)
def test_a_leaf_that_cannot_be_batched_is_named(case):
    with pytest.raises(oxcart.BatchError, match="odd"):
        Batcher(2).stack({"odd": CORPUS[case]()})


def test_an_item_must_be_a_tree():
    cyclic = []
    cyclic.append(cyclic)
    with pytest.raises(oxcart.Error, match="cycl"):
        Batcher(2).stack(cyclic)
    with pytest.raises(oxcart.Error, match=r"handle.*object|object.*handle"):
        Batcher(2).stack({"handle": object()})


def test_a_batch_too_large_to_allocate_leaves_the_batcher_usable():
    batcher = Batcher(2**20)
    with pytest.raises((RuntimeError, MemoryError)):
        batcher.stack(torch.zeros(1).expand(2**40))
    batcher.stack(t(True))
    batcher.flush()
    assert_same(batcher.get(), t([True]))


@pytest.mark.parametrize(
    ("option", "value"),
    [("size", 0), ("size", -1), ("capacity", 0), ("values", "all"), ("device", "meta")],
)
def test_a_wrong_value_for_an_option_is_named(option, value):
    with pytest.raises(ValueError, match=option):
        Batcher(**{"size": 2, option: value})


@pytest.mark.parametrize("option", ["size", "dim", "capacity", "values"])
def test_an_option_of_the_wrong_type_is_a_type_error(option):
    with pytest.raises(TypeError):
        Batcher(**{"size": 2, option: 1.5})


def test_an_each_cannot_be_joined():
    with pytest.raises(oxcart.BatchError, match=r"'tag'.*Each"):
        Batcher(4).cat({"x": torch.ones(2), "tag": oxcart.Each("ab")})
