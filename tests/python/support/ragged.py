"""Seeded ragged items, and padding done the slow, plain way."""

import torch

from support.random_trees import DTYPES, random_tensor


def random_items(rng, device="cpu"):
    """Returns the items, in any strides, and their ragged dims, in any order."""
    rank = rng.randrange(1, 5)
    dims = tuple(rng.sample(range(rank), rng.randrange(1, rank + 1)))
    common, dtype = [rng.randrange(1, 4) for _ in range(rank)], rng.choice(DTYPES)
    shapes = [
        [rng.randrange(6) if dim in dims else common[dim] for dim in range(rank)]
        for _ in range(rng.randrange(1, 7))
    ]
    items = [random_tensor(rng, shape, dtype) for shape in shapes]
    return [_with_same_strides(item, device) for item in items], dims


def _with_same_strides(item, device):
    if device == "cpu":
        return item
    moved = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=device)
    return moved.copy_(item)


def padded_plainly(items, dims=(0,), value=0, side="right", batch_dim=0, multiple_of=1):
    """Returns the data, the mask and the sizes, all on the CPU."""
    slot = [max(sizes) for sizes in zip(*(item.shape for item in items), strict=True)]
    for dim in dims:
        slot[dim] += -slot[dim] % multiple_of
    covered = max(max(dims) + 1, batch_dim)
    data = torch.full((len(items), *slot), value, dtype=items[0].dtype)
    mask = torch.zeros(len(items), *slot[:covered], dtype=torch.bool)
    for row, item in enumerate(items):
        spans = zip(item.shape, slot, strict=True)
        where = [slice(n) if side == "right" else slice(room - n, room) for n, room in spans]
        data[row, *where] = item.cpu()
        mask[row, *where[:covered]] = True
    sizes = torch.tensor([[item.shape[dim] for dim in dims] for item in items])
    return data.movedim(0, batch_dim), mask.movedim(0, batch_dim), sizes


def parts(padded):
    return padded.data.cpu(), padded.mask.cpu(), padded.sizes
