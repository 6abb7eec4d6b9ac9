"""portal, with NumPy leaves. Its batcher is a process of its own, and runs only full batches."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import portal
import torch

from bench import functions, workloads
from bench.field import actors
from bench.field.roster import Runner
from bench.field.service import Service, free_port, passing_server


def _model(rows: np.ndarray) -> Any:
    return functions.model(torch.from_numpy(rows)).numpy()


def _serve(batch_size: int, parent: Connection) -> None:
    port = free_port()
    if batch_size:
        server = portal.BatchServer(port, logging=False)
        server.bind("model", _model, batch=batch_size)
    else:
        server = portal.Server(port, logging=False)
        for name in ("nothing", "act", "touch_pages"):
            server.bind(name, getattr(functions, name))
    parent.send(port)
    server.start()


class _Client:
    def __init__(self, port: int, cleanup: ExitStack) -> None:
        room = 2 * workloads.IN_FLIGHT
        self._client = portal.Client(port, maxinflight=room, max_send_queue=room, logging=False)
        self._client.connect()
        cleanup.callback(self._client.close)

    def leaf(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def call(self, name: str, /, *args: object) -> Any:
        return self._client.call(name, *args).result()

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        wait: Callable[[], Any] = self._client.call(name, *args).result
        return wait


def _run(workload: str, budget: float) -> float:
    batch_size = {"batched": functions.MAX_BATCH, "actors": actors.COUNT}.get(workload, 0)
    with passing_server(partial(_serve, batch_size)) as port, ExitStack() as cleanup:
        return Service(partial(_Client, port, cleanup))(workload, budget)


def start() -> Runner:
    return _run
