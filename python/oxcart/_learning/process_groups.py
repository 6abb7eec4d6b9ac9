"""Reduces on torch.distributed's process groups, made for one epoch and known to nothing else."""

import atexit
import ctypes
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oxcart import _core
from oxcart._errors import GroupChanged

_LONGEST_TIMEOUT = 86_400.0  # Seconds. Gloo counts in 32 bits of milliseconds.
_LONGEST_NAP = 0.001

# Those with work in flight. Destroying one waits for that, which exiting must not.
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


class Backend:
    """The core calls it on a thread that nobody waits for once the epoch is over."""

    def __init__(
        self, kinds: dict[str, str], timeout: float, communicator: _core.Communicator
    ) -> None:
        self._kinds, self._communicator = kinds, communicator
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._groups: dict[str, Any] = {}
        self._stores: list[_Store] = []  # Torch does not keep their Python halves alive.

    def __call__(self, flat: torch.Tensor, op: str) -> bool:
        kind = self._kinds.get(flat.device.type)
        if kind is None or (kind == "gloo" and self._communicator.size == 1):
            return False
        if flat.is_cuda:
            torch.cuda.set_device(flat.device)
        if kind not in self._groups:
            self._groups[kind] = self._connect(kind)
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        self._finish(kind, self._groups[kind].allreduce([flat], options))
        if flat.is_cuda:
            torch.cuda.current_stream().synchronize()
        return True

    def _connect(self, kind: str) -> Any:
        store = _Store(self._communicator, kind, self._timeout)
        self._stores.append(store)
        group: Any = dist.ProcessGroupNCCL if kind == "nccl" else dist.ProcessGroupGloo
        if kind == "nccl":
            options = group.Options()  # With its own timeout, after which it ends the process.
        else:
            # Only a link to a member on another host shows which interface the others reach.
            store.set(f"met/{self._communicator.rank}", b"")
            store.wait([f"met/{rank}" for rank in range(self._communicator.size)])
            options = group._Options()
            options._timeout = timedelta(seconds=self._timeout)
            interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
            options._devices = [group.create_device(interface=name) for name in interfaces] or [
                group.create_device(hostname=self._communicator.host())
            ]
        return group(store, self._communicator.rank, self._communicator.size, options)

    def _finish(self, kind: str, work: Any) -> None:
        """Polls, since a thread that is inside torch when Python exits aborts the process."""
        group, start = self._groups[kind], time.monotonic()
        _busy.add(group)
        while not work.is_completed():
            if not self._communicator.is_over():
                time.sleep(min((time.monotonic() - start) / 32, _LONGEST_NAP))
            elif kind == "nccl":
                group.abort()
                _busy.discard(group)
                raise GroupChanged
            else:
                time.sleep(0.25)  # Gloo cannot be stopped, but gives up by its timeout.
        _busy.discard(group)
        try:
            work.wait()
        except RuntimeError as error:
            if time.monotonic() - start >= self._timeout:
                raise
            raise GroupChanged(
                str(error)
            ) from error  # A new epoch replaces a connection that is cut.
