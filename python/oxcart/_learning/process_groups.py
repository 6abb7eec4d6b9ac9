"""Reduces on torch.distributed's process groups, made for one epoch and known to nothing else."""

import atexit
import ctypes
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from oxcart import _core
from oxcart._errors import GroupChanged
from oxcart._learning.nccl import NcclGroup, identity_of

_LONGEST_TIMEOUT = 86_400.0  # Seconds. Gloo counts in 32 bits of milliseconds.
_LONGEST_NAP = 0.001

# Gloo's groups with work in flight. Destroying one waits for that, which exiting must not.
_busy: set[Any] = set()


@atexit.register
def _leak_the_busy() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_busy)))


class _Store(dist.Store):  # type: ignore[name-defined, misc]
    """Where a process group's ranks find each other. Each key is set once, and sent to all."""

    def __init__(self, communicator: _core.Communicator, kind: str, timeout: float) -> None:
        super().__init__()
        self._communicator, self._kind, self._timeout = communicator, kind, timeout
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._communicator.tell_others(f"{self._kind}/{key}", value)

    def get(self, key: str) -> bytes:
        if key not in self._values:
            self._values[key] = self._communicator.hear(f"{self._kind}/{key}", self._timeout)
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def gather(self, name: str, value: bytes) -> list[bytes]:
        """Each member's value, by rank."""
        self.set(f"{name}/{self._communicator.rank}", value)
        return [self.get(f"{name}/{rank}") for rank in range(self._communicator.size)]


class Backend:
    """The core calls it on a thread that nobody waits for once the epoch is over."""

    def __init__(
        self, kinds: dict[str, str], timeout: float, communicator: _core.Communicator
    ) -> None:
        self._kinds, self._communicator = kinds, communicator
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._groups: dict[str, Any] = {}  # None where the members cannot use that kind.
        self._stores: list[_Store] = []  # Torch does not keep their Python halves alive.

    def __call__(self, flat: torch.Tensor, op: str) -> bool:
        """Reduces in place, or returns False to leave it to the ring."""
        kind = self._kinds.get(flat.device.type)
        if kind is None or (kind == "gloo" and self._communicator.size == 1):
            return False
        if flat.is_cuda:
            torch.cuda.set_device(flat.device)
        if kind not in self._groups:
            self._groups[kind] = self._connect(kind, flat.device)
        if (group := self._groups[kind]) is None:
            return False
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        if kind == "nccl":
            self._reduce_by_nccl(group, flat, options)
        else:
            self._reduce_by_gloo(group, flat, options)
        if flat.is_cuda:
            torch.cuda.current_stream(flat.device).synchronize()
        return True

    def _connect(self, kind: str, device: torch.device) -> Any:
        store = _Store(self._communicator, kind, self._timeout)
        self._stores.append(store)
        rank, size = self._communicator.rank, self._communicator.size
        # Only a link to a member on another host shows which interface the others reach, so the
        # members exchange a message before they ask for their addresses.
        if kind == "nccl":
            if self._communicator.is_extended():  # The first release sends none for NCCL.
                gpus = store.gather("met", identity_of(device))
                if len(set(gpus)) < size:
                    _warn_of_a_shared_gpu()
                    return None
            return NcclGroup(store, rank, size, device, self._communicator.host(), self._timeout)
        store.gather("met", b"")
        group: Any = dist.ProcessGroupGloo
        options = group._Options()
        options._timeout = timedelta(seconds=self._timeout)
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        options._devices = [group.create_device(interface=name) for name in interfaces] or [
            group.create_device(hostname=self._communicator.host())
        ]
        return group(store, rank, size, options)

    # Both of these poll, since a thread that is inside torch when Python exits aborts the process.

    def _reduce_by_gloo(self, group: Any, flat: torch.Tensor, options: Any) -> None:
        work, start = group.allreduce([flat], options), time.monotonic()
        _busy.add(group)
        while not work.is_completed():
            if self._communicator.is_over():
                time.sleep(0.25)  # Gloo cannot be stopped, but gives up by its timeout.
            else:
                _nap(start)
        _busy.discard(group)
        with self._new_epoch_on_error(start):
            work.wait()

    def _reduce_by_nccl(self, group: NcclGroup, flat: torch.Tensor, options: Any) -> None:
        bound = flat.to(group.device)  # An earlier reduction may have been on another GPU.
        torch.cuda.set_device(group.device)
        start = time.monotonic()
        work = group.allreduce([bound], options)
        try:
            with self._new_epoch_on_error(start):
                while not work.is_completed() and group.error() is None:
                    if self._communicator.is_over():
                        raise GroupChanged
                    if time.monotonic() - start >= self._timeout:
                        raise RuntimeError(f"NCCL did not finish within {self._timeout:g} s")
                    _nap(start)
                if error := group.error():
                    raise RuntimeError(f"NCCL failed with {error}")
                work.wait()
        except BaseException:
            group.abort()  # Its kernel would wait for the others for good.
            raise
        if bound is not flat:
            flat.copy_(bound)

    @contextmanager
    def _new_epoch_on_error(self, start: float) -> Iterator[None]:
        """A new epoch replaces a connection that is cut. It would not cure a timeout."""
        try:
            yield
        except RuntimeError as error:
            if time.monotonic() - start >= self._timeout:
                raise
            raise GroupChanged(str(error)) from error


def _nap(start: float) -> None:
    time.sleep(min((time.monotonic() - start) / 32, _LONGEST_NAP))


@cache
def _warn_of_a_shared_gpu() -> None:
    logging.getLogger("oxcart").warning(
        "two members of a group share a GPU, which NCCL refuses, so they reduce on the ring"
    )
