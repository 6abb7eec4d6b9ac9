"""Handing a tensor to another peer with no copy."""

from torch import Tensor

from oxcart import _core


def give(tensor: Tensor) -> _core.Gift:
    """Takes the memory of a tensor from `Peer.allocate`, to go in one call or one handler's result.

    Reading or writing the tensor raises from then on. Any other tensor, or one that still has views
    or arrays, is refused with a ValueError and left as it was.
    """
    return _core.give(tensor)
