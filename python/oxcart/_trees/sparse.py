"""Takes sparse tensors apart, and composes them from parts that nobody has checked.

Torch's public constructors validate according to a flag that all threads share, so this module
calls the operators beneath them.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from oxcart._errors import EncodeError

_LARGEST_EMPTY_DIM = 1 << 20


class _Compressed(NamedTuple):
    """The parts of a CSR, CSC, BSR or BSC tensor."""

    offsets: Tensor
    indices: Tensor
    values: Tensor


def take_apart(tensor: Tensor) -> tuple[list[Tensor], bool]:
    """The parts of a detached tensor, and whether it is coalesced."""
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()], False
    if tensor.layout != torch.sparse_coo:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()], False
    if tensor.is_coalesced() and tensor.is_cpu:
        try:
            _validate_coo(tensor._indices(), tensor._values(), list(tensor.shape), True)
        except RuntimeError:
            # Torch calls a COO tensor that it makes from a CSR one coalesced, even if unsorted.
            tensor = tensor.clone()._coalesced_(False).coalesce()
    return [tensor._indices(), tensor._values()], tensor.is_coalesced()


def compose(layout: torch.layout, sizes: list[int], parts: list[Tensor], coalesced: bool) -> Tensor:
    """The result is on the device of the values, which are the last part.

    The indices are validated as a private copy on the host, and only then go to that device. On a
    GPU, a validation that fails would end the CUDA context.
    """
    _check_parts(parts, 2 if layout == torch.sparse_coo else 3)
    *shared, values = parts
    indices = [part.to("cpu", copy=True) for part in shared]
    if values.is_pinned():  # Torch wants all of the parts pinned, or none.
        values = values.clone()
    device = values.device
    options = {"dtype": values.dtype, "layout": layout, "device": device}
    if layout == torch.sparse_coo:
        _validate_coo(indices[0], values, sizes, coalesced)
        tensor = torch.ops.aten._sparse_coo_tensor_unsafe(
            indices[0].to(device), values, sizes, **options, is_coalesced=coalesced
        )
    else:
        valid = _valid_compressed(_Compressed(indices[0], indices[1], values), sizes, layout)
        tensor = torch.ops.aten._sparse_compressed_tensor_unsafe(
            *(part.to(device) for part in valid), sizes, **options
        )
    return cast(Tensor, tensor)


def _check_parts(parts: list[Tensor], expected: int) -> None:
    """Torch's validation indexes by the values' rank, and allocates by empty indices' sizes."""
    if len(parts) != expected:
        raise EncodeError("malformed tree: a sparse tensor has the wrong number of parts")
    if any(part.dim() == 0 for part in parts):
        raise EncodeError("malformed tree: a part of a sparse tensor has no dims")
    if any(part.numel() == 0 and max(part.shape) > _LARGEST_EMPTY_DIM for part in parts[:-1]):
        raise EncodeError(
            "malformed tree: a sparse tensor's indices are empty, yet have a huge dim"
        )


def _on_host(values: Tensor) -> Tensor:
    """A stand-in for validation, which reads only the shape of the values."""
    if values.is_cpu:
        return values
    return torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)


def _validate_coo(indices: Tensor, values: Tensor, sizes: list[int], coalesced: bool) -> None:
    torch._validate_sparse_coo_tensor_args(indices, _on_host(values), sizes, coalesced, False)


def _valid_compressed(parts: _Compressed, sizes: list[int], layout: torch.layout) -> _Compressed:
    def validated(parts: _Compressed) -> _Compressed:
        torch._validate_sparse_compressed_tensor_args(
            parts.offsets, parts.indices, _on_host(parts.values), sizes, layout, False
        )
        return parts

    try:
        return validated(parts)
    except RuntimeError:
        if not _can_sort(parts):
            raise
    return validated(_sort_indices(parts._replace(values=parts.values.cpu())))


def _can_sort(parts: _Compressed) -> bool:
    offsets, indices, values = parts
    return (
        indices.numel() > 1
        and offsets.dim() == indices.dim()
        and values.shape[: indices.dim()] == indices.shape
    )


def _sort_indices(parts: _Compressed) -> _Compressed:
    """Torch's own products leave the indices of a row unsorted.

    Its validation and some of its kernels need them sorted and distinct. The parts may hold
    anything here, since they are validated afterwards.
    """
    offsets, indices, values = parts
    dim = indices.dim() - 1
    entries = torch.arange(indices.size(dim), dtype=offsets.dtype, device="cpu").expand_as(indices)
    rows = torch.searchsorted(offsets, entries.contiguous(), right=True)
    order = indices.argsort(stable=True, dim=dim)
    order = order.gather(dim, rows.gather(dim, order).argsort(stable=True, dim=dim))

    ordered = indices.gather(dim, order)
    order = order.reshape(order.shape + (1,) * (values.dim() - order.dim()))
    moved = values.gather(dim, order.expand_as(values))
    if dim > 0:  # Each matrix must keep its number of entries.
        return _Compressed(offsets, ordered, moved)

    is_new = torch.ones_like(ordered, dtype=torch.bool)
    is_new[1:] = (ordered.diff() != 0) | (rows.diff() != 0)
    distinct = ordered[is_new]
    if len(distinct) == len(ordered):
        return _Compressed(offsets, ordered, moved)
    counts = is_new.cumsum(0)
    return _Compressed(
        torch.nn.functional.pad(counts, (1, 0)).index_select(0, offsets).to(offsets.dtype),
        distinct,
        torch.zeros_like(moved[: len(distinct)]).index_add_(0, counts - 1, moved),
    )
