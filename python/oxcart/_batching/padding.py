"""Between items of different sizes and one padded tensor. All of these pass gradients.

Where torch is not installed, the results are NumPy's arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, overload

from oxcart import _checks, _core
from oxcart._batching.conversion import as_array, as_items, default_library, is_sparse, library_of
from oxcart._batching.copies import Form, Mask, pack_items, pad_items, unpad_items
from oxcart._batching.options import Pad
from oxcart._checks import Device, Dims, Side
from oxcart._errors import BatchError
from oxcart._optional import extra, is_tensor
from oxcart._trees.containers import register

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Layout = Literal["list", "nested", "packed"]

# Checking options takes as long as padding a small batch. Those of these types are equal only if
# they mean the same, unlike 0.0 and -0.0.
_SIMPLE = frozenset({int, str, type(None)})
_remembered_pad: Callable[..., Pad] = lru_cache(64)(Pad)
_EVERY_DIM = Pad("all")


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

    def like(self, tensor: Tensor) -> Padded:
        """The same raggedness on other data, such as a model's output for this data."""
        data, mask = as_array("tensor", tensor, library_of(self.data)), self.mask
        form = self.dims, self.batch_dim, self.side
        _core.check_padded_alike(data.shape, self.data.shape, form)
        if data.shape[: mask.ndim] != mask.shape or _device_of(data) != _device_of(mask):
            mask = _core.mask_for(data.shape, self.sizes, form, _device_of(data))
        return replace(self, data=data, mask=mask)

    @overload
    def unpad(self, layout: Literal["list"] = "list") -> list[Tensor]: ...

    @overload
    def unpad(self, layout: Literal["nested", "packed"]) -> Tensor: ...

    def unpad(self, layout: Layout = "list") -> Any:
        return _unpad(self.data, self.sizes, (self.dims, self.batch_dim, self.side), layout)


def _device_of(array: object) -> torch.device | None:
    return array.device if is_tensor(array) else None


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
    target = None if device is None else _checks.device(device)
    arrays = as_items(items)
    is_first = _checks.flag("batch_first", batch_first) or (arrays and arrays[0].ndim == 0)
    is_simple = _SIMPLE.issuperset(map(type, (dims, value, multiple_of, side, length)))
    how = (_remembered_pad if is_simple else Pad)(
        dims, value, multiple_of, side=side, length=length
    )
    data, mask, sizes, form = pad_items(arrays, how, 0 if is_first else 1, "ragged", target)
    if target is not None and is_tensor(data):
        # Torch keeps pinned memory from reuse until its upload is over.
        is_pinned = data.is_cpu and not is_sparse(data)
        data, mask = (part.to(target, non_blocking=is_pinned) for part in (data, mask))
    padded = Padded(data, mask, sizes, *form)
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
) -> Any:
    """Copies the real elements out of padded data. `sizes` is [B] or [B, len(dims)].

    "packed" joins the items along their one ragged dim. "nested" has the jagged layout for one
    ragged dim, and the strided layout otherwise.
    """
    library = _torch() if layout == "nested" else default_library()
    data, ragged = as_array("data", data, library), _checks.dims(dims)
    form = (
        tuple(range(data.ndim - 1)) if ragged == "all" else ragged,
        0 if _checks.flag("batch_first", batch_first) or data.ndim == 1 else 1,
        _checks.choice("side", side, "right", "left"),
    )
    return _unpad(data, as_array("sizes", sizes, library), form, layout)


def _torch() -> Any:
    """For nested tensors, which NumPy has nothing like."""
    with extra("torch"):
        import torch
    return torch


def _unpad(data: Any, sizes: Any, form: Form, layout: Layout) -> Any:
    if _checks.choice("layout", layout, "list", "nested", "packed") == "list":
        return unpad_items(data, sizes, form)
    if layout == "packed":
        return pack_items(data, sizes, form)
    data, sizes = as_array("data", data, _torch()), as_array("sizes", sizes, _torch()).cpu()
    return (_jagged if len(form[0]) == 1 else _strided)(data, sizes, form)


def _strided(data: Tensor, sizes: Tensor, form: Form) -> Any:
    return _torch().nested.as_nested_tensor(unpad_items(data, sizes, form), data.dtype, data.device)


def _jagged(data: Tensor, sizes: Tensor, form: Form) -> Any:
    torch = _torch()
    values, lengths = pack_items(data, sizes, form), sizes.reshape(-1).long()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    # Given the extremes, torch need not read them back from the device.
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        values,
        (offsets.pin_memory() if data.is_cuda else offsets).to(data.device, non_blocking=True),
        jagged_dim=form[0][0] % values.dim() + 1,
        min_seqlen=shortest,
        max_seqlen=longest,
    )


def to_tensor_mask(items: Iterable[Any], mask_dim: int | None = None) -> tuple[Tensor, Tensor]:
    """Pads every dim with zeros, and returns the data and a mask that is true on real elements.

    The mask has `mask_dim` dims or, for None, the fewest that tell real elements from padding.
    """
    mask: Mask = "fewest" if mask_dim is None else _checks.integer("mask_dim", mask_dim, 0)
    return pad_items(as_items(items), _EVERY_DIM, 0, mask)[:2]


def from_padded_tensor(data: Tensor, sizes: Any, *, layout: torch.layout | None = None) -> Tensor:
    """The inverse of `to_tensor_mask`, as a nested tensor. `sizes` is [B, item rank].

    `layout` is torch.strided, which None stands for, or torch.jagged.
    """
    library = _torch()
    if layout not in (None, library.strided, library.jagged):
        raise ValueError(f"layout must be torch.strided or torch.jagged, not {layout!r}")
    data, sizes = as_array("data", data, library), as_array("sizes", sizes, library).cpu()
    every_dim = tuple(range(data.dim() - 1))
    form: Form = every_dim, 0, "right"
    if layout != library.jagged:
        nested: Tensor = _strided(data, sizes, form)
        return nested

    if not every_dim:
        raise BatchError("the jagged layout needs items of at least one dim")
    shapes = _core.item_shapes(data.shape, sizes, form)
    ragged = [dim for dim in every_dim if len({shape[dim] for shape in shapes}) > 1] or [0]
    if len(ragged) > 1:
        raise BatchError(f"the jagged layout has one ragged dim, but sizes differ on dims {ragged}")
    for dim in every_dim:
        if dim != ragged[0] and shapes:
            data = data.narrow(dim + 1, 0, shapes[0][dim])
    return unpad(data, [shape[ragged[0]] for shape in shapes], dims=ragged[0], layout="nested")
