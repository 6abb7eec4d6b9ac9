"""Moves trees of PyTorch tensors between named peers, and batches them."""

from typing import TYPE_CHECKING

from oxcart import _torch_check

_torch_check.check_torch()  # Before the extension loads: under another torch it could crash.

from oxcart._batcher import Batcher
from oxcart._chunked import chunked
from oxcart._collate import PadCollate
from oxcart._containers import Each, register
from oxcart._context import Context, context
from oxcart._core import Future, RemoteFunction
from oxcart._errors import (
    AuthError,
    BatchError,
    Cancelled,
    EncodeError,
    EnvError,
    EnvTimeout,
    Error,
    NoSuchFunction,
    Overloaded,
    PeerLost,
    RemoteError,
    Timeout,
)
from oxcart._handlers import batched
from oxcart._options import Batching, Limits, Pad
from oxcart._padding import Padded, from_padded_tensor, pad, to_tensor_mask, unpad
from oxcart._peer import Peer
from oxcart._remote import Remote
from oxcart._spawn import Actor, spawn
from oxcart._spawned import current_peer

if TYPE_CHECKING:
    from oxcart._envs.pool import EnvPool
else:

    def __getattr__(name: str) -> type:  # Most programs never need Gymnasium.
        if name != "EnvPool":
            raise AttributeError(f"module 'oxcart' has no attribute {name!r}")
        from oxcart._envs.pool import EnvPool

        return EnvPool


__all__ = [
    "Actor",
    "AuthError",
    "BatchError",
    "Batcher",
    "Batching",
    "Cancelled",
    "Context",
    "Each",
    "EncodeError",
    "EnvError",
    "EnvPool",
    "EnvTimeout",
    "Error",
    "Future",
    "Limits",
    "NoSuchFunction",
    "Overloaded",
    "Pad",
    "PadCollate",
    "Padded",
    "Peer",
    "PeerLost",
    "Remote",
    "RemoteError",
    "RemoteFunction",
    "Timeout",
    "batched",
    "chunked",
    "context",
    "current_peer",
    "from_padded_tensor",
    "pad",
    "register",
    "spawn",
    "to_tensor_mask",
    "unpad",
]

# Tracebacks and pickles then name these by the path that will last.
for _class in (Error, *Error.__subclasses__(), EnvTimeout, Each, Batching, Limits, Pad, PadCollate):
    _class.__module__ = __name__

__version__ = "0.1.0"
