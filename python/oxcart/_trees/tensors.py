"""Takes apart and composes the tensors that DLPack cannot carry as they are.

The core imports this module when it first meets torch.
"""

import threading
import warnings
from typing import Any, NamedTuple

from oxcart._errors import EncodeError
from oxcart._optional import extra

with extra("torch"):
    import torch
    from torch import Tensor

from oxcart._trees import sparse

# As `Composite::kind_name` gives them.
_NESTED, _JAGGED, _QUANTIZED = "nested", "jagged", "quantized"
_SPARSE_LAYOUTS = {
    "sparse COO": torch.sparse_coo,
    "sparse CSR": torch.sparse_csr,
    "sparse CSC": torch.sparse_csc,
    "sparse BSR": torch.sparse_bsr,
    "sparse BSC": torch.sparse_bsc,
}
_SPARSE_KINDS = {layout: kind for kind, layout in _SPARSE_LAYOUTS.items()}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_kinds_composed: set[str] = set()
_first_of_its_kind = threading.RLock()


class Parts(NamedTuple):
    """A `Composite` of the core."""

    kind: str
    sizes: list[int]
    tensors: list[Tensor]
    coalesced: bool = False


def open_tensor(tensor: Tensor) -> Tensor | Parts | None:
    """A plain dense tensor whose memory holds the same values, or else the tensor's parts.

    It is None for a subclass that keeps its data in a way of its own.
    """
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return _open_jagged(tensor.detach()) if tensor.layout == torch.jagged else None
    with torch._C.DisableTorchFunction():  # A subclass has no say in how its data travels.
        if tensor.is_meta:  # So is one that has been given, on torch's CPU builds.
            why = getattr(tensor, "why_no_data", "a tensor on the meta device has no data")
            raise EncodeError(why)
        if torch._is_functional_tensor(tensor):
            raise EncodeError("a tensor inside torch.func.functionalize has no data of its own")
        tensor = tensor.detach()
        if tensor.is_quantized:
            return _open_quantized(tensor)
        if tensor.is_nested:
            return Parts(_NESTED, [], list(tensor.unbind()))
        if tensor.layout == torch.strided:
            return _materialize(tensor)
        if tensor.layout not in _SPARSE_KINDS:
            raise EncodeError("its layout is not supported")
        return Parts(_SPARSE_KINDS[tensor.layout], list(tensor.shape), *sparse.take_apart(tensor))


def compose(kind: str, sizes: list[int], parts: list[Tensor], coalesced: bool) -> Tensor:
    """Undoes `open_tensor`. The parts may hold anything, and the sender may still change them."""
    if kind in _kinds_composed:
        return _compose(kind, sizes, parts, coalesced)
    # Torch warns once that a layout is new, but the receiver did not choose it. Catching warnings
    # affects every thread, so it is done no more often than that.
    with _first_of_its_kind, warnings.catch_warnings(action="ignore"):
        tensor = _compose(kind, sizes, parts, coalesced)
    _kinds_composed.add(kind)
    return tensor


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits, for a dtype that DLPack has no code for."""
    return tensor.detach().view(_INTEGERS_BY_SIZE[tensor.itemsize])


def on_storage(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    sizes: list[int],
    strides: list[int],
) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, sizes, strides)


def _materialize(tensor: Tensor) -> Tensor:
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_conj().resolve_neg()


def _compose(kind: str, sizes: list[int], parts: list[Tensor], coalesced: bool) -> Tensor:
    if kind == _JAGGED:
        return _build_jagged(sizes, parts)
    if kind == _QUANTIZED:
        return _build_quantized(sizes, parts)
    try:
        if kind == _NESTED:
            return torch.nested.as_nested_tensor(parts)
        return sparse.compose(_SPARSE_LAYOUTS[kind], sizes, parts, coalesced)
    except EncodeError:
        raise
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise EncodeError(f"invalid {kind} tensor: {error}") from None


def _open_jagged(tensor: Any) -> Parts:
    dim = next(dim for dim, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt))
    values, offsets = tensor.values(), tensor.offsets()
    if tensor.lengths() is not None or offsets[0] != 0 or offsets[-1] != values.size(dim - 1):
        # Leaves out the gaps between the items.
        lengths = offsets.diff() if tensor.lengths() is None else tensor.lengths()
        values = torch.cat([values.narrow(dim - 1, 0, 0), *tensor.unbind()], dim - 1)
        offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=offsets.dtype), (1, 0))
    return Parts(_JAGGED, [dim], [values, offsets])


def _build_jagged(sizes: list[int], parts: list[Tensor]) -> Tensor:
    [dim], [values, offsets] = sizes, parts
    offsets = offsets.to("cpu", copy=True)  # Out of the sender's reach, before it is checked.
    if (
        dim < 1
        or offsets.dim() != 1
        or offsets.dtype not in (torch.int32, torch.int64)
        or (int(offsets[0]), int(offsets[-1])) != (0, values.size(dim - 1))
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise EncodeError("a jagged tensor's offsets do not fit its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device), jagged_dim=dim)


def _open_quantized(tensor: Tensor) -> Parts:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise EncodeError(f"the packed dtype {tensor.dtype} is not supported")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zero = torch.tensor(tensor.q_zero_point(), device="cpu")
        return Parts(_QUANTIZED, [], [tensor.int_repr(), scale, zero])
    scaling = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return Parts(_QUANTIZED, [tensor.q_per_channel_axis()], [tensor.int_repr(), *scaling])


def _build_quantized(sizes: list[int], parts: list[Tensor]) -> Tensor:
    integers, scales, zeros = parts
    if not sizes:
        return torch._make_per_tensor_quantized_tensor(integers, float(scales), int(zeros))
    if not scales.shape == zeros.shape == (integers.size(sizes[0]),):
        raise EncodeError("a quantized tensor's scales do not fit its channels")
    return torch._make_per_channel_quantized_tensor(integers, scales, zeros, sizes[0])
