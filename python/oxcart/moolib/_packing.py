"""What travels: a pickle, and beside it the tensors, which Oxcart moves without one.

Pickles name `_Place` and `_subclasses._reunited`, so those names are part of the wire format.
"""

import pickle
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from oxcart.moolib._subclasses import parted
from oxcart.moolib._trees import replace

Packed: TypeAlias = tuple[bytes, list[Tensor]]


@dataclass(slots=True)
class _Place:
    """Where a tensor was. Only its elements travel, so it has the strides if they are unusual."""

    index: int
    strides: tuple[int, ...] | None


def pack(value: object) -> Packed:
    """The tensors are borrowed. All else is captured."""
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> _Place:
        tensors.append(tensor)
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        is_unusual = is_dense and not tensor.is_contiguous()
        return _Place(len(tensors) - 1, tensor.stride() if is_unusual else None)

    return pickle.dumps(replace(Tensor, set_aside, value, parted), pickle.HIGHEST_PROTOCOL), tensors


def unpack(packed: Packed) -> Any:
    pickled, tensors = packed

    def put_back(place: _Place) -> Tensor:
        return _restrided(tensors[place.index], place.strides)

    value = pickle.loads(pickled)
    return replace(_Place, put_back, value) if tensors else value


def _restrided(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is None or strides == tensor.stride():
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # An expanded dim has one row.
    result[once] = tensor[once]
    return result
