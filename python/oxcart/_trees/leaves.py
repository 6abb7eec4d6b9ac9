"""Describes and rebuilds the kinds of array that only Python has an API for."""

import ast
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oxcart._errors import EncodeError

_JAGGED, _QUANTIZED = 6, 7  # `CompositeKind` in the core.
_LONGEST_DTYPE = 1 << 16  # Characters of description.


def describe_dtype(dtype: np.dtype[Any]) -> str:
    """The description that a .npy file would hold."""
    description = repr(np.lib.format.dtype_to_descr(dtype))
    if parse_dtype(description, dtype.itemsize) != dtype:
        raise EncodeError(f"the dtype {dtype} is not one of NumPy's own")
    return description


@lru_cache(maxsize=256)
def parse_dtype(description: str, itemsize: int) -> np.dtype[Any]:
    if len(description) > _LONGEST_DTYPE:
        raise EncodeError(f"a dtype's description is longer than {_LONGEST_DTYPE} characters")
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject or dtype.subdtype or dtype.itemsize != itemsize:
        raise EncodeError(f"the dtype {dtype} is not {itemsize} bytes of plain data")
    return dtype


def open_tensor(tensor: Tensor) -> tuple[int, list[int], list[Tensor]] | None:
    """The kind, sizes and parts of a jagged or quantized tensor."""
    if tensor.is_quantized:
        return _QUANTIZED, *_open_quantized(tensor)
    if tensor.layout == torch.jagged:
        return _JAGGED, *_open_jagged(tensor.detach())
    return None


def build_tensor(kind: int, sizes: list[int], parts: list[Tensor]) -> Tensor:
    return _build_jagged(sizes, parts) if kind == _JAGGED else _build_quantized(sizes, parts)


def _open_jagged(tensor: Any) -> tuple[list[int], list[Tensor]]:
    dim = next(dim for dim, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt))
    values, offsets = tensor.values(), tensor.offsets()
    if tensor.lengths() is not None or offsets[0] != 0 or offsets[-1] != values.size(dim - 1):
        # Leaves out the gaps between the items.
        lengths = offsets.diff() if tensor.lengths() is None else tensor.lengths()
        values = torch.cat([values.narrow(dim - 1, 0, 0), *tensor.unbind()], dim - 1)
        offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=offsets.dtype), (1, 0))
    return [dim], [values, offsets]


def _build_jagged(sizes: list[int], parts: list[Tensor]) -> Tensor:
    [dim], [values, offsets] = sizes, parts
    offsets = offsets.clone()  # Out of the sender's reach, before it is checked.
    if (
        dim < 1
        or offsets.dim() != 1
        or offsets.dtype not in (torch.int32, torch.int64)
        or (int(offsets[0]), int(offsets[-1])) != (0, values.size(dim - 1))
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise EncodeError("a jagged tensor's offsets do not fit its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)


def _open_quantized(tensor: Tensor) -> tuple[list[int], list[Tensor]]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise EncodeError(f"the packed dtype {tensor.dtype} is not supported")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        return [], [tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point())]
    scaling = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.q_per_channel_axis()], [tensor.int_repr(), *scaling]


def _build_quantized(sizes: list[int], parts: list[Tensor]) -> Tensor:
    integers, scales, zeros = parts
    if not sizes:
        return torch._make_per_tensor_quantized_tensor(integers, float(scales), int(zeros))
    if not scales.shape == zeros.shape == (integers.size(sizes[0]),):
        raise EncodeError("a quantized tensor's scales do not fit its channels")
    return torch._make_per_channel_quantized_tensor(integers, scales, zeros, sizes[0])
