"""Broker and Group: they check their arguments, and pick a backend."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

from oxcart import _checks, _core
from oxcart._calls.peer import Peer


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
        several hosts and all have `insecure=True`. The sockets of those two take anyone.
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
        kinds = _kinds_by_device(backend)
        self._core = _core.Group(
            peer,
            name,
            _checks.instance("broker", broker, str),
            _checks.integer("min_size", min_size, 1),
            backend,
            partial(_make_backend, backend, kinds, peer._timeout()) if kinds else None,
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
        if not callable(op):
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


def _kinds_by_device(backend: str) -> dict[str, str]:
    """Tensors on any other type of device go over the peers' links."""
    has = {
        "gloo": dist.is_available() and dist.is_gloo_available(),
        "nccl": dist.is_available() and dist.is_nccl_available() and torch.cuda.is_available(),
    }
    if not has.get(backend, True):
        raise ValueError(f"the backend {backend!r} is not available with this torch on this host")
    kinds = {
        "auto": {"cpu": "gloo", "cuda": "nccl"},
        "gloo": {"cpu": "gloo", "cuda": "gloo"},
        "nccl": {"cuda": "nccl"},
        "oxcart": {},
    }[backend]
    return {device: kind for device, kind in kinds.items() if has[kind]}


def _make_backend(
    backend: str, kinds: dict[str, str], timeout: float, communicator: _core.Communicator
) -> Any:
    if backend == "auto" and not communicator.defaults_to_gloo():
        kinds = {device: kind for device, kind in kinds.items() if kind != "gloo"}
    if not kinds:
        return None
    from oxcart._learning.process_groups import (
        Backend,  # Some builds of torch lack what it imports.
    )

    return Backend(kinds, timeout, communicator)
