"""What a Batcher makes of its items."""

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS, DTYPES, NUMPY_DTYPES, VIEWS, Point, patterned
from tensordict import TensorDict

import oxcart
from oxcart import Batcher, Each

t = torch.tensor


def finished(batcher):
    return [batcher.get() for _ in range(len(batcher))]


def stacked(*items, **options):
    batcher = Batcher(len(items), **options)
    for item in items:
        batcher.stack(item)
    return batcher.get(timeout=0)


def test_a_batch_is_finished_by_its_last_item():
    batcher = Batcher(2)
    lengths = []
    for index in range(5):
        batcher.stack(t(index))
        lengths.append((len(batcher), batcher.empty()))
    assert lengths == [(0, True), (1, False), (1, False), (2, False), (2, False)]
    assert_same(finished(batcher), [t([0, 1]), t([2, 3])])
    assert batcher.empty()


def test_what_overflows_starts_the_next_batch():
    batcher = Batcher(4)
    batcher.cat(torch.arange(3))
    batcher.cat(torch.arange(3, 14))
    assert_same(finished(batcher), list(torch.arange(12).split(4)))
    batcher.cat(torch.arange(14, 16))
    assert_same(finished(batcher), [torch.arange(12, 16)])


def test_flush_finishes_a_partial_batch_and_nothing_more():
    batcher = Batcher(4, dim=1)
    batcher.flush()
    batcher.stack(t([1, 2]))
    batcher.stack(t([3, 4]))
    batcher.flush()
    batcher.flush()
    assert_same(finished(batcher), [t([[1, 3], [2, 4]])])


def test_each_batch_may_have_a_form_of_its_own():
    batcher = Batcher(2)
    batcher.stack(t(1))
    batcher.stack(t(2))
    batcher.cat({"x": torch.ones(2, 3), "tag": "new"})
    assert_same(finished(batcher), [t([1, 2]), {"x": torch.ones(2, 3), "tag": "new"}])


@pytest.mark.parametrize("add", [Batcher.stack, Batcher.cat])
@pytest.mark.parametrize(
    "make",
    [lambda: torch.ones(1), lambda: np.ones(1), lambda: torch.ones(1).to_sparse()],
    ids=["tensor", "numpy", "sparse"],
)
@pytest.mark.parametrize("size", [1, 2])
def test_data_is_copied_on_entry(add, make, size):
    batcher, item = Batcher(size), make()
    add(batcher, item)
    item *= 5
    batcher.flush()
    assert batcher.get().sum() == 1


def test_a_kept_batch_is_never_reused():
    batcher, kept = Batcher(2), []
    for index in range(50):
        batcher.cat(torch.full((2, 1000), index))
        kept.append(batcher.get()[1, :2])
    assert_same(kept, [t([index, index]) for index in range(50)])


@pytest.mark.parametrize("dim", [0, 1])
def test_every_dtype_is_batched(dim):
    batch = [patterned((2, 2), dtype) for dtype in DTYPES]
    items = [[leaf.select(dim, index) for leaf in batch] for index in range(2)]
    assert_same(stacked(*items, dim=dim), batch)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_stays_numpy(dtype):
    batch = np.arange(6).astype(dtype).reshape(3, 2)
    assert_same(stacked(*batch.T, dim=-1), batch)


def test_arrays_and_tensors_mix_and_the_first_item_decides():
    tensor, array = t([1, 2]), np.array([3, 4])
    assert_same(stacked(tensor, array), t([[1, 2], [3, 4]]))
    assert_same(stacked(array, tensor), np.array([[3, 4], [1, 2]]))


def test_numpy_scalars_become_an_array():
    assert_same(stacked(np.float32(1), np.float32(2)), np.array([1, 2], np.float32))


@pytest.mark.parametrize("case", VIEWS)
def test_views_are_batched_by_value(case):
    item = CORPUS[case]()
    leaves = item if isinstance(item, list) else [item]
    assert_same(stacked(leaves, leaves), [torch.stack([leaf, leaf]) for leaf in leaves])


@pytest.mark.parametrize("case", ["coo", "coo-duplicates", "coo-hybrid", "coo-all-zero"])
def test_sparse_items_make_a_sparse_batch(case):
    item = CORPUS[case]()
    assert_same(stacked(item, item * 2), torch.stack([item, item * 2]))


@pytest.mark.parametrize("dim", [0, 1])
def test_sparse_items_overflow_too(dim):
    dense = torch.arange(36).view(6, 6) % 4
    batcher = Batcher(2, dim=dim)
    for part in dense.split([1, 4, 1], dim):
        batcher.cat(part.to_sparse())
    assert_same(finished(batcher), [part.to_sparse() for part in dense.split(2, dim)])


@pytest.mark.parametrize("dim", [0, 1])
def test_tensordicts_get_the_batch_size_that_torch_gives_them(dim):
    item = TensorDict({"x": torch.arange(24).view(2, 3, 4)}, [2, 3])
    assert_same(stacked(item, item, dim=dim), torch.stack([item, item], dim))
    batcher = Batcher(2 * item.shape[dim], dim=dim)
    batcher.cat(item)
    batcher.cat(item)
    assert_same(finished(batcher), [torch.cat([item, item], dim)])


def test_a_registered_container_is_batched_by_its_children():
    class Box:
        def __init__(self, children, label):
            self.children, self.label = children, label

    oxcart.register(Box, lambda box: (box.children, box.label), Box)
    batch = stacked(Box([t(1)], "a"), Box([t(2)], "a"))
    assert_same([batch.children, batch.label], [[t([1, 2])], "a"])
    with pytest.raises(oxcart.BatchError):
        stacked(Box([t(1)], "a"), Box([t(2)], "b"))


def test_dicts_are_matched_by_key():
    first, second = {"a": t(1), "b": t(2)}, {"b": t(20), "a": t(10)}
    expected = {"a": t([1, 10]), "b": t([2, 20])}
    assert_same(stacked(first, second), expected)
    assert_same(stacked({"obs": first}, {"obs": second}), {"obs": expected})


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("each", {"id": Each([1, 2]), "info": Point(Each([0.5, 1.5]), Each(["pong", "pong"]))}),
        ("stack", {"id": t([1, 2]), "info": Point(t([0.5, 1.5]).double(), "pong")}),
        (
            {"id": "each", "info.x": "stack"},
            {"id": Each([1, 2]), "info": Point(t([0.5, 1.5]).double(), "pong")},
        ),
    ],
    ids=["each", "stack", "by-path"],
)
def test_values_chooses_what_becomes_of_plain_leaves(values, expected):
    items = [{"id": 1, "info": Point(0.5, "pong")}, {"id": 2, "info": Point(1.5, "pong")}]
    assert_same(stacked(*items, values=values), expected)


def test_the_plain_leaves_of_an_item_follow_its_overflow():
    batcher = Batcher(3, values={"id": "stack", "tag": "each"})
    for index, tag in enumerate("abc"):
        batcher.cat({"x": torch.zeros(2), "id": index, "tag": tag, "game": "pong"})
    assert_same(
        finished(batcher),
        [
            {"x": torch.zeros(3), "id": t([0, 0, 1]), "tag": Each("ab"), "game": "pong"},
            {"x": torch.zeros(3), "id": t([1, 2, 2]), "tag": Each("bc"), "game": "pong"},
        ],
    )
