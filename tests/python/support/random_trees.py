"""Seeded random trees. `rng` is always a random.Random."""

import math
from collections import OrderedDict

import numpy as np
import torch

from support.corpus import Point, Sample

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bfloat16),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]
KEYS = ["obs", "action", "", "a.b", 0, -7, 2.5, None, b"raw", (1, "x")]


def random_tensor(rng, shape, dtype):
    """Random values, stored with dims in a random order and with random gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    stored = [shape[dim] * steps[dim] for dim in order]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = torch.randint(2 if dtype == torch.bool else 120, stored, generator=generator)
    if dtype.is_complex:
        values = values * (1 + 2j)
    view = values.to(dtype).permute([order.index(dim) for dim in range(len(shape))])
    view = view[tuple(slice(None, None, step) for step in steps)]
    return view.conj() if rng.random() < 0.5 else view


def random_plain(rng):
    return rng.choice(
        [
            None,
            rng.random() < 0.5,
            rng.getrandbits(rng.choice([4, 63, 64, 200])) * rng.choice([1, -1]),
            rng.uniform(-1e9, 1e9),
            complex(rng.random(), rng.random()),
            "".join(rng.choices("ab\0é牛", k=rng.randrange(20))),
            rng.randbytes(rng.randrange(20)),
        ]
    )


def random_leaf(rng):
    if rng.random() < 0.35:
        return random_plain(rng)
    shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
    if rng.random() < 0.15:  # On either side of the size at which leaves take another route.
        shape = [rng.randrange(1, 300), rng.randrange(1, 100)]
    if rng.random() < 0.25:
        values = np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8)
        return values.astype(rng.choice(["u1", "i8", "f4", ">i2", "U3"])).reshape(shape).T
    return random_tensor(rng, shape, rng.choice(DTYPES))


def random_tree(rng, make_leaf=random_leaf, depth=4):
    if depth == 0 or rng.random() < 0.2:
        return make_leaf(rng)
    kind = rng.choice([list, tuple, dict, OrderedDict, Point, Sample])
    count = 2 if kind in (Point, Sample) else rng.randrange(5)
    children = [random_tree(rng, make_leaf, depth - 1) for _ in range(count)]
    if kind in (dict, OrderedDict):
        return kind(zip(rng.sample(KEYS, count), children, strict=True))
    return kind(children) if kind in (list, tuple) else kind(*children)


def map_leaves(fn, *trees):
    """Applies `fn` across the matching leaves of trees made of random_tree's containers."""
    first = trees[0]
    match first:
        case dict():
            return type(first)((k, map_leaves(fn, *(tree[k] for tree in trees))) for k in first)
        case Sample():
            return Sample(**map_leaves(fn, *map(vars, trees)))
        case Point():
            return Point(*map_leaves(fn, *map(list, trees)))
        case list() | tuple():
            return type(first)(map_leaves(fn, *group) for group in zip(*trees, strict=True))
        case _:
            return fn(*trees)
