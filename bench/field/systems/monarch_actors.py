"""A Monarch actor in a process of its own, with NumPy leaves, which it pickles fastest.

RDMABuffer is its way to move bulk data, but without RDMA hardware is no faster than a message.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from monarch.actor import Actor, endpoint, this_host
from torch import Tensor

from bench import functions
from bench.field.roster import Runner
from bench.field.service import Service


class _Server(Actor):  # type: ignore[misc]
    @endpoint(instrument=False)  # type: ignore[untyped-decorator]
    def run(self, name: str, *args: object) -> Any:
        return getattr(functions, name)(*args)


class _Client:
    def __init__(self) -> None:
        self._process = this_host().spawn_procs()
        self._run = self._process.spawn("server", _Server).run

    def leaf(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def call(self, name: str, /, *args: object) -> Any:
        return self._run.call_one(name, *args).get()

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        wait: Callable[[], Any] = self._run.call_one(name, *args).get
        return wait


def start() -> Runner:
    return Service(_Client)
