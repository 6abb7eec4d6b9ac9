"""Handing a tensor to another peer with no copy."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from oxcart import _core
from oxcart._optional import extra, is_tensor

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

# The attribute of a storage that holds its `AllocatedMemory`. Torch keeps a storage's Python object
# for as long as any tensor uses the storage.
_MEMORY = "_oxcart_memory"


def allocate(peer: _core.Peer, to: str, shape: list[int], dtype: Any, waits: bool) -> "Tensor":
    with extra("torch"):
        import torch

    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4):
        raise ValueError("a quantized tensor cannot be allocated")
    tensor, memory = _core.allocate(peer, to, shape, dtype, waits)
    setattr(tensor.untyped_storage(), _MEMORY, memory)
    return tensor


def give(tensor: "Tensor") -> _core.Gift:
    """Takes the memory of a tensor from `Peer.allocate`, to go in one call or one handler's result.

    Reading or writing the tensor raises from then on. Any other tensor, or one that still has views
    or arrays, is refused with a ValueError and left as it was.
    """
    if not is_tensor(tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    import torch

    if why := getattr(tensor, "why_no_data", None):
        raise ValueError(why)
    if tensor.layout != torch.strided or tensor.is_nested:
        return _core.give(None, tensor, False, False)  # It raises.
    storage = tensor.untyped_storage()
    memory: _core.AllocatedMemory | None = getattr(storage, _MEMORY, None)
    is_view = tensor._base is not None or tensor.is_conj() or tensor.is_neg()
    # A view could be made to raise like the tensor, but not the raw pointer of an array. One from
    # `numpy` holds the storage, and one from DLPack holds the tensor itself. The storage's two
    # rightful holders are the tensor and its own Python object.
    has_aliases = tensor._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2
    gift = _core.give(memory, tensor, is_view or not tensor.is_contiguous(), has_aliases)
    assert memory is not None
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, memory.given_message())
    else:  # Only torch's GPU builds have that function.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        # The core reads a tensor without `__torch_function__`, but refuses one that has no data.
        torch._C._swap_tensor_impl(tensor, torch.empty_like(tensor, device="meta"))
        tensor.__class__, storage.__class__ = _unusable_classes(memory.given_message())
    return gift


@lru_cache
def _unusable_classes(message: str) -> "tuple[type[Tensor], type[UntypedStorage]]":
    import torch

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(message)

    class GivenTensor(torch.Tensor):
        why_no_data = message
        __torch_function__ = classmethod(refuse)

    class GivenStorage(torch.UntypedStorage):
        __getattribute__ = refuse

    return GivenTensor, GivenStorage
