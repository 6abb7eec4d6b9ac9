"""Oxcart, with default settings."""

import asyncio
import math
from functools import partial

import oxcart
from bench import workloads
from bench.contenders import OxcartClient, Transport, serve_oxcart
from bench.field import restarts, streams
from bench.field.roster import STREAMS, Runner
from bench.field.service import Service, fork_server


def _service(transport: Transport) -> Runner:
    address = fork_server(serve_oxcart)
    service = Service(lambda: OxcartClient(address, transport))

    def run(workload: str, budget: float) -> float:
        if workload not in STREAMS:
            return service(workload, budget)
        with asyncio.Runner() as runner:
            stream = partial(service.client.stream, workload)
            return streams.seconds_per_item(stream, runner.get_loop(), budget)

    return run


def default() -> Runner:
    service = _service("auto")

    def run(workload: str, budget: float) -> float:
        if workload == "restart":
            with oxcart.spawn(restarts.make_class(), restarts=math.inf, retries=math.inf) as actor:
                return restarts.seconds_per_restart(actor.pid)
        if workload != "envs":
            return service(workload, budget)
        with oxcart.EnvPool("CartPole-v1", workloads.ENVS, num_workers=2) as pool:
            pool.reset(seed=0)
            return workloads.envs(pool, budget)

    return run


def tcp() -> Runner:
    return _service("tcp")
