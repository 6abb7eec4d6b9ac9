"""Oxcart, with default settings."""

import oxcart
from bench import workloads
from bench.contenders import OxcartClient, Transport, serve_oxcart
from bench.field.roster import Runner
from bench.field.service import Service, fork_server


def _service(transport: Transport) -> Service:
    address = fork_server(serve_oxcart)
    return Service(lambda: OxcartClient(address, transport))


def default() -> Runner:
    service = _service("auto")

    def run(workload: str, budget: float) -> float:
        if workload != "envs":
            return service(workload, budget)
        with oxcart.EnvPool("CartPole-v1", workloads.ENVS, num_workers=2) as pool:
            pool.reset(seed=0)
            return workloads.envs(pool, budget)

    return run


def tcp() -> Runner:
    return _service("tcp")
