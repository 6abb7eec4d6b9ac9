"""Moves trees of tensors and arrays between named peers, and batches them."""

import typing as _typing
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION

from oxcart import _optional
from oxcart._actors.spawn import Actor, processes, spawn
from oxcart._actors.spawned import current_peer
from oxcart._actors.supervisor import Exit, ProcessInfo
from oxcart._batching.batcher import Batcher
from oxcart._batching.chunked import chunked
from oxcart._batching.collate import PadCollate
from oxcart._batching.options import Batching, Limits, Pad
from oxcart._batching.padding import Padded, from_padded_tensor, pad, to_tensor_mask, unpad
from oxcart._calls.completion import as_completed, wait
from oxcart._calls.context import Context, context
from oxcart._calls.gifts import give
from oxcart._calls.handlers import batched
from oxcart._calls.peer import Peer
from oxcart._calls.remote import Remote
from oxcart._calls.state import State, Steps
from oxcart._calls.topics import Subscription
from oxcart._calls.trace import trace
from oxcart._cmake import cmake_prefix_path
from oxcart._core import Future, Gift, RemoteFunction, Session, Stream
from oxcart._errors import (
    AuthError,
    BatchError,
    Cancelled,
    EncodeError,
    EnvError,
    EnvTimeout,
    Error,
    GroupChanged,
    NoSuchFunction,
    Overloaded,
    PeerLost,
    RemoteError,
    SessionLost,
    Timeout,
)
from oxcart._learning.accumulator import Accumulator
from oxcart._learning.groups import Broker, Group
from oxcart._learning.launch import Placement, placement
from oxcart._replay import Replay, Sample
from oxcart._rollouts.advantages import advantages
from oxcart._trees.containers import Each, Same, register

if _typing.TYPE_CHECKING:
    from oxcart._envs.pool import EnvPool
    from oxcart._rollouts.rollout import Rollout
else:

    def __getattr__(name: str) -> type:  # Most programs never need Gymnasium.
        if name == "Rollout":
            with _optional.extra("envs"):
                import oxcart._envs.plan  # noqa: F401
            with _optional.extra("torch"):
                from oxcart._rollouts.rollout import Rollout

            return Rollout
        if name != "EnvPool":
            raise AttributeError(f"module 'oxcart' has no attribute {name!r}")
        with _optional.extra("envs"):
            from oxcart._envs.pool import EnvPool

        return EnvPool

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ALL_COMPLETED",
    "FIRST_COMPLETED",
    "FIRST_EXCEPTION",
    "Accumulator",
    "Actor",
    "AuthError",
    "BatchError",
    "Batcher",
    "Batching",
    "Broker",
    "Cancelled",
    "Context",
    "Each",
    "EncodeError",
    "EnvError",
    "EnvPool",
    "EnvTimeout",
    "Error",
    "Exit",
    "Future",
    "Gift",
    "Group",
    "GroupChanged",
    "Limits",
    "NoSuchFunction",
    "Overloaded",
    "Pad",
    "PadCollate",
    "Padded",
    "Peer",
    "PeerLost",
    "Placement",
    "ProcessInfo",
    "Remote",
    "RemoteError",
    "RemoteFunction",
    "Replay",
    "Rollout",
    "Same",
    "Sample",
    "Session",
    "SessionLost",
    "State",
    "Steps",
    "Stream",
    "Subscription",
    "Timeout",
    "advantages",
    "as_completed",
    "batched",
    "chunked",
    "cmake_prefix_path",
    "context",
    "current_peer",
    "from_padded_tensor",
    "give",
    "pad",
    "placement",
    "processes",
    "register",
    "spawn",
    "to_tensor_mask",
    "trace",
    "unpad",
    "wait",
]

# Tracebacks and pickles then name these by the path that will last.
_OPTIONS = Each, Same, Batching, Limits, Pad, PadCollate, Placement, State, Steps
for _class in (Error, *Error.__subclasses__(), EnvTimeout, Exit, ProcessInfo, Sample, *_OPTIONS):
    _class.__module__ = __name__

__version__ = "0.2.0"
