"""TorchRL's inference server, on the transport that it offers for env worker processes."""

import itertools
import multiprocessing
import signal
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.modules.inference_server import InferenceServer, ProcessSlotTransport

from bench import functions, workloads
from bench.field import actors
from bench.field.roster import Runner
from bench.field.service import Service, passing_server


def _act(batch: Any) -> Any:
    return batch.update(functions.act(batch))


def _touch_pages(batch: Any) -> Any:
    return batch.set("out", torch.tensor([functions.touch_pages(row) for row in batch["in"]]))


def _model(batch: Any) -> Any:
    return batch.set("out", functions.model(batch["in"]))


def _layout(workload: str) -> tuple[Callable[[Any], Any], dict[str, Tensor], dict[str, Tensor]]:
    """A server has one function, and the shapes of its request and response are fixed."""
    if workload == "step":
        return _act, workloads.observation(), functions.act(workloads.observation())
    if workload == "bulk":
        data = torch.zeros(workloads.BULK_BYTES, dtype=torch.uint8)
        return _touch_pages, {"in": data}, {"out": torch.tensor(0)}
    row = torch.zeros(functions.FEATURES)
    return _model, {"in": row}, {"out": functions.model(row)}


def _serve(function: Any, transport: Any, slots: int, parent: Connection) -> None:
    size = min(slots, functions.MAX_BATCH)
    options = {"collect_stats": False, "policy_version_key": None}
    with InferenceServer(function, transport, max_batch_size=size, **options):
        parent.send(None)
        signal.pause()


class _Client:
    """A slot holds one call, so calls in flight take the slots in turn."""

    def __init__(self, slots: list[Any]) -> None:
        self._slots = itertools.cycle(slots)

    def leaf(self, tensor: Tensor) -> Tensor:
        return tensor

    def call(self, name: str, /, *args: object) -> Any:
        return self.submit(name, *args)()

    def submit(self, name: str, /, *args: Any) -> Callable[[], Any]:
        if name == "act":
            wait: Callable[[], Any] = next(self._slots).submit(TensorDict(args[0])).result
            return wait
        future = next(self._slots).submit(TensorDict({"in": args[0]}))
        return lambda: future.result()["out"]


def _run(workload: str, budget: float) -> float:
    function, request, response = _layout(workload)
    count = {"batched": workloads.IN_FLIGHT, "actors": actors.COUNT}.get(workload, 1)
    fork = multiprocessing.get_context("fork")
    transport = ProcessSlotTransport(
        TensorDict(request), TensorDict(response), num_slots=count, ctx=fork
    )
    slots = [transport.client() for _ in range(count)]
    service = Service(lambda: _Client(slots), lambda index: _Client([slots[index]]))
    with passing_server(partial(_serve, function, transport, count)):
        return service(workload, budget)


def start() -> Runner:
    return _run
