"""A Batcher agrees with torch.stack and torch.cat on random trees, along any dim."""

import random
from dataclasses import dataclass

import pytest
import torch
from support.compare import assert_same
from support.random_trees import DTYPES, map_leaves, random_plain, random_tensor, random_tree

from oxcart import Batcher

SEEDS = range(100)


@dataclass
class Leaf:
    shape: list
    dtype: torch.dtype


def random_form(rng, min_rank):
    """A tree of Leaf and plain values, with at least one Leaf."""

    def leaf(rng):
        rank = min_rank + rng.randrange(3)
        return Leaf([rng.choice([0, 1, 1, 2, 2, 3, 3, 5]) for _ in range(rank)], rng.choice(DTYPES))

    def leaf_or_plain(rng):
        return leaf(rng) if rng.random() < 0.8 else random_plain(rng)

    return [leaf(rng), random_tree(rng, leaf_or_plain, depth=3)]


def random_item(rng, form, dim=None, length=None):
    """Fills a form with tensors that, if `dim` is given, have `length` there."""

    def fill(leaf):
        if not isinstance(leaf, Leaf):
            return leaf
        shape = list(leaf.shape)
        if dim is not None:
            shape[dim] = length
        return random_tensor(rng, shape, leaf.dtype)

    return map_leaves(fill, form)


def map_tensors(fn, *trees):
    return map_leaves(
        lambda *leaves: fn(leaves) if torch.is_tensor(leaves[0]) else leaves[0], *trees
    )


def assert_batches(batcher, whole, size, dim):
    """Checks that the batcher has cut `whole` into pieces of `size`, and holds the remainder."""
    total = whole[0].shape[dim]
    assert len(batcher) == total // size
    batcher.flush()
    batcher.close()
    expected = [
        map_tensors(lambda x, at=at: x[0].narrow(dim, at, min(size, total - at)), whole)
        for at in range(0, total, size)
    ]
    assert_same(list(batcher), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_stack_agrees_with_torch_stack(seed):
    rng = random.Random(seed)
    size, dim = rng.randint(1, 6), rng.randint(-3, 2)
    form = random_form(rng, min_rank=max(dim, -dim - 1))
    items = [random_item(rng, form) for _ in range(rng.randint(1, 15))]
    batcher = Batcher(size, dim=dim)
    for item in items:
        batcher.stack(item)
    assert_batches(batcher, map_tensors(lambda x: torch.stack(x, dim), *items), size, dim)


@pytest.mark.parametrize("seed", SEEDS)
def test_cat_agrees_with_torch_cat(seed):
    rng = random.Random(seed)
    size, dim = rng.randint(1, 6), rng.randint(-3, 2)
    form = random_form(rng, min_rank=max(dim + 1, -dim))
    lengths = [rng.choice([0, 1, size, rng.randint(1, 3 * size)]) for _ in range(rng.randint(1, 8))]
    items = [random_item(rng, form, dim, length) for length in lengths]
    batcher = Batcher(size, dim=dim)
    for item in items:
        batcher.cat(item)
    assert_batches(batcher, map_tensors(lambda x: torch.cat(x, dim), *items), size, dim)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_items_large_enough_to_copy_in_parallel_agree_too(dim):
    rng = random.Random(dim)
    form = [Leaf([130, 130, 130], torch.float32)]
    items = [random_item(rng, form, dim, length) for length in (70, 150, 31)]
    batcher = Batcher(100, dim=dim)
    for item in items:
        batcher.cat(item)
    assert_batches(batcher, map_tensors(lambda x: torch.cat(x, dim), *items), 100, dim)
