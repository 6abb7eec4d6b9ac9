"""Ray Serve, in its mode for high throughput. A handle skips the HTTP proxy."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import ray
import torch
from ray import serve

from bench import functions, workloads
from bench.field import streams
from bench.field.roster import STREAMS, Runner
from bench.field.service import Service, fork_server
from bench.field.systems import ray_cluster


def _serve(parent: Connection) -> None:
    class Model:
        # Any wait would be spent in full by every batch of `actors`.
        @serve.batch(  # type: ignore[untyped-decorator]
            max_batch_size=functions.MAX_BATCH, batch_wait_timeout_s=0
        )
        async def __call__(self, rows: list[np.ndarray]) -> list[np.ndarray]:
            return list(functions.model(torch.from_numpy(np.stack(rows))).numpy())

        async def generators(self, first: int) -> AsyncIterator[int]:
            for item in functions.count(first):
                yield item

        @serve.batch(  # type: ignore[untyped-decorator]
            max_batch_size=streams.COUNT, batch_wait_timeout_s=streams.BATCH_WAIT
        )
        async def steps(self, firsts: list[int]) -> AsyncIterator[list[int]]:
            for items in functions.count_together(np.array(firsts)):
                yield items

    address = ray_cluster.start()
    serve.start(proxy_location="Disabled")
    deployment = serve.deployment(
        Model,
        max_ongoing_requests=2 * workloads.IN_FLIGHT,
        logging_config={"enable_access_log": False},
    )
    serve.run(deployment.bind(), name="model", route_prefix=None)
    parent.send(address)
    signal.pause()


class _Client:
    """In this mode a handle routes on its caller's event loop, which saves a thread hop."""

    def __init__(self, address: str) -> None:
        ray.init(address, log_to_driver=False)
        self._loop = asyncio.new_event_loop()
        self._handle = serve.get_app_handle("model")

    async def _ask(self, *args: object) -> Any:
        return await self._handle.remote(*args)

    async def _streaming(self, name: str) -> Any:
        return self._handle.options(stream=True, method_name=name)

    def leaf(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def call(self, name: str, /, *args: object) -> Any:
        return self._loop.run_until_complete(self._ask(*args))

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        task = self._loop.create_task(self._ask(*args))
        return lambda: task.result() if task.done() else self._loop.run_until_complete(task)

    def seconds_per_item(self, name: str, budget: float) -> float:
        method = self._loop.run_until_complete(self._streaming(name))
        return streams.seconds_per_item(method.remote, self._loop, budget)


def start() -> Runner:
    ray_cluster.make_home()
    service = Service(partial(_Client, fork_server(_serve)))

    def run(workload: str, budget: float) -> float:
        measure = service.client.seconds_per_item if workload in STREAMS else service
        return measure(workload, budget)

    return run
