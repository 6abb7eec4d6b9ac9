"""A Ray actor, called directly or through a compiled graph. Ray maps NumPy leaves in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.dag import InputNode
from torch import Tensor

from bench import functions, workloads
from bench.field import restarts
from bench.field.roster import Runner
from bench.field.service import Service
from bench.field.systems import ray_cluster


class _Server:
    def run(self, name: str, *args: object) -> Any:
        return getattr(functions, name)(*args)

    def run_packed(self, call: tuple[Any, ...]) -> Any:
        return self.run(*call)


class _Client:
    def __init__(self, send: Callable[..., Any]) -> None:
        self._send = send

    def leaf(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def call(self, name: str, /, *args: object) -> Any:
        return ray.get(self._send(name, *args))

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        return partial(ray.get, self._send(name, *args))


def _actor() -> Any:
    ray_cluster.make_home()
    ray_cluster.start()
    return ray.remote(enable_task_events=False)(_Server).remote()


def plain() -> Runner:
    actor = _actor()
    service = Service(lambda: _Client(actor.run.remote))

    def run(workload: str, budget: float) -> float:
        if workload != "restart":
            return service(workload, budget)
        options = {"max_restarts": -1, "max_task_retries": -1, "enable_task_events": False}
        supervised = ray.remote(**options)(restarts.make_class()).remote()
        return restarts.seconds_per_restart(lambda: ray.get(supervised.pid.remote()))

    return run


def compiled() -> Runner:
    actor = _actor()
    ray.get(actor.run.remote("nothing"))  # A graph's calls time out sooner than an actor starts.

    def run(workload: str, budget: float) -> float:
        # A graph keeps a buffer for each call that may be in flight, so each workload has its own.
        in_flight = workloads.IN_FLIGHT if workload == "pipelined" else 1
        with InputNode() as call:
            graph = actor.run_packed.bind(call)
        graph = graph.experimental_compile(_max_inflight_executions=in_flight)
        try:
            return Service(lambda: _Client(lambda *call: graph.execute(call)))(workload, budget)
        finally:
            graph.teardown()

    return run
