"""Broker and Group: they check their arguments, and pick a backend."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self

from oxcart import _checks, _core
from oxcart._calls.peer import Peer
from oxcart._optional import extra, has_torch, imported_torch

if TYPE_CHECKING:
    import torch

# What carries the arrays of each type of device. Those of any other type go over the peers' links.
_KINDS_BY_DEVICE = {
    "auto": {"cpu": "gloo", "cuda": "nccl"},
    "gloo": {"cpu": "gloo", "cuda": "gloo"},
    "nccl": {"cuda": "nccl"},
    "oxcart": {},
}


class Broker:
    """Tells the members of each Group who else is in it, until it or its peer is closed.

    It carries no training data, and keeps nothing that a restart would lose.
    """

    def __init__(self, peer: Peer) -> None:
        self._core = _core.Broker(_checks.instance("peer", peer, Peer))
        peer._keep_open()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Group:
    """Joins `peer` to the others that join `name` at the broker. It never waits.

    broker: the name of the broker's peer.
    min_size: with fewer than so many, the group has no members and its work waits.
    backend: what carries reductions. "oxcart" is the peers' own links. "auto" is that, except
        without a token: then CUDA tensors go by NCCL, and the others by Gloo if the members are on
        several hosts and all have torch and `insecure=True`. The sockets of those two take anyone.
    """

    def __init__(
        self,
        peer: Peer,
        name: str,
        *,
        broker: str = "broker",
        min_size: int = 1,
        backend: Literal["auto", "gloo", "nccl", "oxcart"] = "auto",
    ) -> None:
        self._peer = _checks.instance("peer", peer, Peer)
        self._name = _checks.instance("name", name, str)
        _checks.choice("backend", backend, "auto", "gloo", "nccl", "oxcart")
        if backend == "auto" and peer._has_token():
            backend = "oxcart"
        if backend in ("gloo", "nccl") and not _is_available(backend):
            raise ValueError(
                f"the backend {backend!r} is not available with this torch on this host"
            )
        self._core = _core.Group(
            peer,
            name,
            _checks.instance("broker", broker, str),
            _checks.integer("min_size", min_size, 1),
            backend,
            None if backend == "oxcart" else partial(_TorchBackend, backend, peer._timeout()),
            has_torch(),
        )
        peer._keep_open()

    @property
    def members(self) -> list[str]:
        """The peers' names, oldest first."""
        return self._core.members()

    @property
    def epoch(self) -> int:
        """It rises with each change of membership."""
        return self._core.epoch()

    def wait(self, size: int, timeout: float | None = None) -> None:
        """Waits until the group can work, with `size` members or more."""
        self._core.wait(
            _checks.integer("size", size, 1),
            None if timeout is None else _checks.seconds("timeout", timeout),
        )

    def all_reduce(
        self,
        tree: object,
        *,
        op: Literal["sum", "mean", "min", "max"] | Callable[[Any, Any], Any] = "sum",
        key: str = "",
    ) -> _core.Future:
        """Each member's nth call with a `key` meets the others' nth. `tree` is captured first.

        If membership changes under it, the future fails with GroupChanged on all who remain.
        """
        if callable(op):
            op = partial(_fold, op)
        else:
            _checks.choice("op", op, "sum", "mean", "min", "max")
        _checks.instance("key", key, str)
        return self._core.all_reduce(self._peer, self._name, tree, op, key)

    def leave(self) -> None:
        self._core.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()

    def __repr__(self) -> str:
        return f"<oxcart.Group {self._name!r} of {self._peer.name!r}>"


def _fold(op: Callable[[Any, Any], Any], left: object, right: object) -> object:
    if (torch := imported_torch()) is None:
        return op(left, right)
    with torch.no_grad():
        return op(left, right)


def _is_available(kind: str) -> bool:
    with extra("torch"):
        import torch
        import torch.distributed as dist

    if not dist.is_available():
        return False
    if kind == "gloo":
        return dist.is_gloo_available()
    return dist.is_nccl_available() and torch.cuda.is_available()


class _TorchBackend:
    """The process groups of one epoch. It imports torch only once it is given an array."""

    def __init__(self, backend: str, timeout: float, communicator: _core.Communicator) -> None:
        self.kinds = dict(_KINDS_BY_DEVICE[backend])
        if backend == "auto" and not communicator.defaults_to_gloo():
            del self.kinds["cpu"]
        self._timeout, self._communicator = timeout, communicator

    def __call__(self, flat: "torch.Tensor", op: str) -> bool:
        return self._reduce is not None and self._reduce(flat, op)

    @cached_property
    def _reduce(self) -> "Callable[[torch.Tensor, str], bool] | None":
        kinds = {device: kind for device, kind in self.kinds.items() if _is_available(kind)}
        if not kinds:
            return None
        # Some builds of torch lack what this imports.
        from oxcart._learning.process_groups import Backend

        return Backend(kinds, self._timeout, self._communicator)
