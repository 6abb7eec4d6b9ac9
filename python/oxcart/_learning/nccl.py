"""NCCL's process group, made so that a member survives the loss of another."""

import fcntl
import ipaddress
import os
import socket
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Torch reads these when it makes a group. By default, and under torchrun, its watchdog ends the
# process on any error or timeout, and its monitor asks the store from a thread of its own.
_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}
_SIOCGIFADDR = 0x8915


class _Settings:
    """Sets `_SETTINGS` while any group is being made. That may wait for this process's others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved: dict[str, str] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._saved = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
                os.environ.update(_SETTINGS)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    for name in _SETTINGS.keys() - self._saved.keys():
                        del os.environ[name]
                    os.environ.update(self._saved)


_settings = _Settings()


class NcclGroup:
    """It is bound to one GPU, and is aborted when it is dropped or Python exits."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, host: str, timeout: float
    ) -> None:
        # NCCL reads this only once, so the loopback would shut out every later host.
        if not ipaddress.ip_address(host).is_loopback and (interface := interface_of(host)):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        group_type: Any = dist.ProcessGroupNCCL
        options = group_type.Options()
        options._timeout = timedelta(seconds=timeout)
        with _settings.applied():
            try:
                # Otherwise it takes the GPU whose index is the rank, which is the order of joining.
                self._group = group_type(store, rank, size, options, device_id=device)
            except TypeError:  # An older torch, which takes the GPU of the first tensor.
                self._group = group_type(store, rank, size, options)
        self.device = device
        # A shutdown would wait for the other members, who may be dead.
        self.abort = weakref.finalize(self, _abort, self._group, store, os.getpid())

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Any:
        return self._group.allreduce(tensors, options)

    def error(self) -> str | None:
        """A failed work may never complete, or may complete with no error of its own."""
        name: str = self._group.get_error().name
        return None if name == "SUCCESS" else name


def identity_of(device: torch.device) -> bytes:
    """Equal for one GPU in all processes, whatever index each knows it by."""
    return str(torch.cuda.get_device_properties(device).uuid).encode()


def interface_of(host: str) -> str | None:
    """The network interface that has this IP address."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if address.version == 6:
        lines = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((line[-1] for line in lines if line[0] == address.packed.hex()), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if request[20:24] == address.packed:
                    return name
    return None


def _abort(group: Any, _store_kept_alive: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of NCCL's threads.
        group.abort()
