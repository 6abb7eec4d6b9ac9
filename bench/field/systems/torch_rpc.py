"""torch.distributed.rpc on TensorPipe, which picks shared memory by itself."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc

from bench import functions
from bench.field import actors
from bench.field.roster import Runner
from bench.field.service import Service, fork_server, passing_server

_waiting: SimpleQueue[tuple[Tensor, Any]] = SimpleQueue()


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def _model(row: Tensor) -> Any:
    """Frees its RPC thread at once, as torch's tutorial on batching advises."""
    answer: Any = torch.futures.Future()
    _waiting.put((row, answer))
    return answer


def _join(store: str, rank: int, clients: int) -> None:
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
    rpc.init_rpc(  # type: ignore[no-untyped-call]
        f"rank{rank}", rank=rank, world_size=1 + clients, rpc_backend_options=options
    )


def _serve(clients: int, parent: Connection) -> None:
    store = f"{tempfile.mkdtemp()}/store"  # A TCP store would ask DNS for names.
    parent.send(store)
    _join(store, 0, clients)
    # Waiting for a full batch, as the tutorial does, hangs once RPC threads overtake each other.
    while True:
        calls = [_waiting.get()]
        while len(calls) < functions.MAX_BATCH and not _waiting.empty():
            calls.append(_waiting.get())
        rows, answers = zip(*calls, strict=True)
        for answer, output in zip(answers, functions.model(torch.stack(rows)), strict=True):
            answer.set_result(output.clone())  # A view would send the whole batch.


class _Client:
    def __init__(self, store: str, clients: int, index: int) -> None:
        _join(store, 1 + index, clients)
        self._server = rpc.get_worker_info("rank0")
        self._functions = vars(functions) | {"model": _model}

    def leaf(self, tensor: Tensor) -> Tensor:
        return tensor

    def call(self, name: str, /, *args: object) -> Any:
        return rpc.rpc_sync(self._server, self._functions[name], args)

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        wait: Callable[[], Any] = rpc.rpc_async(self._server, self._functions[name], args).wait
        return wait


def start() -> Runner:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    alone = Service(partial(_Client, fork_server(partial(_serve, 1)), 1, 0))

    def run(workload: str, budget: float) -> float:
        if workload != "actors":
            return alone(workload, budget)
        # A world's size is fixed, so the actors have their own. Its server spins once they leave.
        with passing_server(partial(_serve, actors.COUNT)) as store:
            return actors.seconds_per_call(partial(_Client, store, actors.COUNT), budget)

    return run
