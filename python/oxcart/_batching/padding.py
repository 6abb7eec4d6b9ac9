"""Between items of different sizes and one padded tensor. All of these pass gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, overload

import torch
from torch import Tensor

from oxcart import _checks, _core
from oxcart._batching.conversion import as_tensor, as_tensors
from oxcart._batching.options import Pad
from oxcart._checks import Device, Dims, Side
from oxcart._errors import BatchError
from oxcart._trees.containers import register

Layout = Literal["list", "nested", "packed"]

# Checking options takes as long as padding a small batch. Those of these types are equal only if
# they mean the same, unlike 0.0 and -0.0.
_SIMPLE = frozenset({int, str, type(None)})
_remembered_pad: Callable[..., Pad] = lru_cache(64)(Pad)


@dataclass(frozen=True, eq=False)
class Padded:
    """Padded data, and which of it is real.

    mask: true on real elements. It covers the batch dim and the dims up to the last ragged one.
    sizes: int64 [B, len(dims)], on the CPU.
    dims: the ragged ones, counted in an item.
    """

    __module__ = "oxcart"  # The core knows it by this name.
    _value = 0  # What `pad` was given. It is no field, since it does not travel.

    data: Tensor
    mask: Tensor
    sizes: Tensor
    dims: tuple[int, ...] = (0,)
    batch_dim: int = 0
    side: Side = "right"

    @property
    def lengths(self) -> Tensor:
        """The sizes along the first ragged dim."""
        if not self.dims:
            raise BatchError("there are no lengths, because no dim is ragged")
        return self.sizes[:, 0]

    def like(self, tensor: Tensor) -> "Padded":
        """The same raggedness on other data, such as a model's output for this data."""
        tensor = as_tensor("tensor", tensor)
        form = self.dims, self.batch_dim, self.side
        mask = _core.mask_like(self.data, self.mask, self.sizes, form, tensor)
        return replace(self, data=tensor, mask=mask)

    @overload
    def unpad(self, layout: Literal["list"] = "list") -> list[Tensor]: ...

    @overload
    def unpad(self, layout: Literal["nested", "packed"]) -> Tensor: ...

    def unpad(self, layout: Layout = "list") -> list[Tensor] | Tensor:
        return _unpad(self.data, self.sizes, self.dims, self.batch_dim, self.side, layout)


def _open(padded: Padded) -> tuple[list[Tensor], object]:
    context = padded.batch_dim, padded.side == "left", tuple(padded.dims)
    return [padded.data, padded.mask, padded.sizes], context


def _build(tensors: list[Tensor], context: tuple[int, bool, tuple[int, ...]]) -> Padded:
    (data, mask, sizes), (batch_dim, is_left, dims) = tensors, context
    return Padded(data, mask, sizes, dims, batch_dim, "left" if is_left else "right")


register(Padded, _open, _build)


def pad(
    items: Iterable[Any],
    *,
    dims: Dims = 0,
    value: complex = 0,
    batch_first: bool = True,
    side: Side = "right",
    length: int | Sequence[int | None] | None = None,
    multiple_of: int | Sequence[int] = 1,
    device: Device | None = None,
) -> Padded:
    """Pads tensors or arrays of one rank and dtype, or a nested tensor, into one batch.

    `dims` are those of an item that may differ. Each is padded to `length`, or to the largest item,
    and then up to a multiple of `multiple_of`. The result is on the items' device, or on `device`.
    """
    tensors = as_tensors(items)
    is_first = _checks.flag("batch_first", batch_first) or (tensors and tensors[0].dim() == 0)
    is_simple = _SIMPLE.issuperset(map(type, (dims, value, multiple_of, side, length)))
    how = (_remembered_pad if is_simple else Pad)(
        dims, value, multiple_of, side=side, length=length
    )
    target = None if device is None else _checks.device(device)
    padded = Padded(*_core.pad(tensors, how, 0 if is_first else 1, target), side)
    object.__setattr__(padded, "_value", how.value)
    return padded


@overload
def unpad(
    data: Tensor,
    sizes: Any,
    *,
    dims: Dims = 0,
    layout: Literal["list"] = "list",
    batch_first: bool = True,
    side: Side = "right",
) -> list[Tensor]: ...


@overload
def unpad(
    data: Tensor,
    sizes: Any,
    *,
    dims: Dims = 0,
    layout: Literal["nested", "packed"],
    batch_first: bool = True,
    side: Side = "right",
) -> Tensor: ...


def unpad(
    data: Tensor,
    sizes: Any,
    *,
    dims: Dims = 0,
    layout: Layout = "list",
    batch_first: bool = True,
    side: Side = "right",
) -> list[Tensor] | Tensor:
    """Copies the real elements out of padded data. `sizes` is [B] or [B, len(dims)].

    "packed" joins the items along their one ragged dim. "nested" has the jagged layout for one
    ragged dim, and the strided layout otherwise.
    """
    data, ragged = as_tensor("data", data), _checks.dims(dims)
    return _unpad(
        data,
        as_tensor("sizes", sizes),
        tuple(range(data.dim() - 1)) if ragged == "all" else ragged,
        0 if _checks.flag("batch_first", batch_first) or data.dim() == 1 else 1,
        _checks.choice("side", side, "right", "left"),
        layout,
    )


def _unpad(
    data: Tensor, sizes: Tensor, dims: tuple[int, ...], batch_dim: int, side: Side, layout: Layout
) -> list[Tensor] | Tensor:
    form = dims, batch_dim, side
    if _checks.choice("layout", layout, "list", "nested", "packed") == "list":
        return _core.unpad_list(data, sizes, form)
    if layout == "packed":
        return _core.unpad_packed(data, sizes, form)
    if len(dims) != 1:
        return _core.unpad_nested(data, sizes, form)
    sizes = sizes.cpu()
    values, lengths = _core.unpad_packed(data, sizes, form), sizes.reshape(-1).long()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    # Given the extremes, torch need not read them back from the device.
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        values,
        (offsets.pin_memory() if data.is_cuda else offsets).to(data.device, non_blocking=True),
        jagged_dim=dims[0] % values.dim() + 1,
        min_seqlen=shortest,
        max_seqlen=longest,
    )


def to_tensor_mask(items: Iterable[Any], mask_dim: int | None = None) -> tuple[Tensor, Tensor]:
    """Pads every dim with zeros, and returns the data and a mask that is true on real elements.

    The mask has `mask_dim` dims or, for None, the fewest that tell real elements from padding.
    """
    rank = None if mask_dim is None else _checks.integer("mask_dim", mask_dim, 0)
    return _core.to_tensor_mask(as_tensors(items), rank)


def from_padded_tensor(data: Tensor, sizes: Any, *, layout: torch.layout = torch.strided) -> Tensor:
    """The inverse of `to_tensor_mask`, as a nested tensor. `sizes` is [B, item rank]."""
    if layout not in (torch.strided, torch.jagged):
        raise ValueError(f"layout must be torch.strided or torch.jagged, not {layout!r}")
    data, sizes = as_tensor("data", data), as_tensor("sizes", sizes).cpu()
    every_dim = tuple(range(data.dim() - 1))
    if layout == torch.strided:
        return _core.unpad_nested(data, sizes, (every_dim, 0, "right"))

    if not every_dim:
        raise BatchError("the jagged layout needs items of at least one dim")
    # Checks the sizes against the data's shape, with nothing to copy.
    _core.unpad_list(torch.empty(*data.shape, 0), sizes, (every_dim, 0, "right"))
    table = sizes.reshape(len(data), len(every_dim))
    ragged = [dim for dim in every_dim if (table[:, dim] != table[:1, dim]).any()] or [0]
    if len(ragged) > 1:
        raise BatchError(f"the jagged layout has one ragged dim, but sizes differ on dims {ragged}")
    for dim in every_dim:
        if dim != ragged[0] and len(table):
            data = data.narrow(dim + 1, 0, int(table[0, dim]))
    return unpad(data, table[:, ragged[0]], dims=ragged[0], layout="nested")
