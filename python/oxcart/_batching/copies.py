"""The core's padding and packing, with gradients. Each of the two is the other's gradient.

The operands are all tensors or all NumPy arrays, and so are the results.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from math import prod
from types import ModuleType
from typing import Any, Literal

import numpy as np

from oxcart import _core
from oxcart._batching.conversion import default_library, empty_dtype, library_of
from oxcart._batching.options import Pad
from oxcart._checks import Side
from oxcart._optional import is_tensor

Form = tuple[tuple[int, ...], int, Side]  # The ragged dims, the batch dim and the side.
Mask = Literal["ragged", "fewest"] | int | None
Shapes = list[tuple[int, ...]]

_MOST_OUTPUTS = 256


@cache
def _gradients() -> ModuleType:
    from oxcart._batching import gradients

    return gradients


def _are_tracked(arrays: list[Any]) -> bool:
    return bool(arrays) and is_tensor(arrays[0]) and _gradients().are_tracked(arrays)


def pad_items(
    items: list[Any], how: Pad, batch_dim: int, mask: Mask = None, device: Any = None
) -> tuple[Any, Any, Any, Form]:
    """The data, mask, sizes and form. Host memory is pinned if it is bound for `device`."""
    dtype = None if items else empty_dtype(default_library())
    data, real, sizes, dims, batch_dim = _core.pad(items, how, batch_dim, mask, device, dtype)
    form = dims, batch_dim, how.side
    if isinstance(data, tuple):
        data = _pad_tracked_sparse(items, how, batch_dim) if _are_tracked(items) else _coo(*data)
    elif _are_tracked(items):
        kept = sizes.clone()  # The caller may change its own.
        data = _gradients().with_gradient(data, items, lambda whole: unpad_items(whole, kept, form))
    return data, real, sizes, form


def _coo(indices: Any, values: Any, shape: Sequence[int]) -> Any:
    return library_of(values).sparse_coo_tensor(
        indices.to(values.device), values, shape, check_invariants=False
    )


def _pad_tracked_sparse(items: list[Any], how: Pad, batch_dim: int) -> Any:
    """It pads the positions of the values, and then looks them up, which autograd can follow."""
    torch = library_of(items[0])
    coos = [item.to_sparse().coalesce() for item in items]
    values = [coo.values() for coo in coos]
    flat = torch.cat([values[0].new_zeros(1), *map(torch.flatten, values)])  # 0 is the padding's.
    parts = torch.arange(1, len(flat), device=flat.device).split([own.numel() for own in values])
    positions = [
        _coo(coo.indices(), part.view_as(own), coo.shape)
        for coo, part, own in zip(coos, parts, values, strict=True)
    ]
    indices, padded, shape = _core.pad(positions, how, batch_dim, None, None, None)[0]
    return _coo(indices, flat.take(padded), shape)


def pack_items(data: Any, sizes: Any, form: Form, *, is_joined: bool = True) -> Any:
    """The items in one new array: joined along their ragged dim, or else each flattened."""
    packed = _core.pack(data, sizes, form, is_joined)
    if not _are_tracked([data]):
        return packed
    (dims, batch_dim, side), shape = form, data.shape
    shapes, slot = _core.item_shapes(shape, sizes, form), list(shape)
    del slot[batch_dim]

    def backward(gradient: Any) -> list[Any]:
        if not shapes:
            return [gradient.new_zeros(shape)]
        items = _split_packed(gradient, shapes, dims[0] if is_joined else None)
        how = Pad(dims, side=side, length=[slot[dim] for dim in dims])
        return [pad_items(items, how, batch_dim)[0]]

    return _gradients().with_gradient(packed, [data], backward)


def unpad_items(data: Any, sizes: Any, form: Form) -> list[Any]:
    """Views of one new array."""
    # Items that are joined on dim 0 are contiguous too, and need one view each rather than two.
    is_joined = tuple(form[0]) == (0,)
    packed = pack_items(data, sizes, form, is_joined=is_joined)
    shapes = _core.item_shapes(data.shape, sizes, form)
    return _split_packed(packed, shapes, 0 if is_joined else None) if shapes else []


def _split_packed(packed: Any, shapes: Shapes, dim: int | None) -> list[Any]:
    """`dim` is None for a flat array. The views may be written to, as nothing else holds it."""
    counts = list(map(prod, shapes)) if dim is None else [shape[dim] for shape in shapes]
    parts = split(packed, counts, dim or 0, are_writable=True)
    if dim is None:
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return parts


def split(whole: Any, counts: list[int], dim: int, *, are_writable: bool = False) -> list[Any]:
    """Views, whose gradient takes linear time.

    That of one split is quadratic in its parts, so a tensor that needs one is split in stages.
    """
    if not is_tensor(whole):
        return np.split(whole, list(accumulate(counts[:-1])), dim)
    tensor_type = library_of(whole).Tensor
    cut: Callable[..., Any] = (
        tensor_type.unsafe_split_with_sizes if are_writable else tensor_type.split_with_sizes
    )
    if len(counts) <= _MOST_OUTPUTS or not whole.requires_grad:
        return list(cut(whole, counts, dim))
    groups = [counts[at : at + _MOST_OUTPUTS] for at in range(0, len(counts), _MOST_OUTPUTS)]
    stages = split(whole, list(map(sum, groups)), dim, are_writable=are_writable)
    return [
        part for stage, group in zip(stages, groups, strict=True) for part in cut(stage, group, dim)
    ]
