"""Who races, and in which workloads."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

from bench.field import environments

UNBATCHED = ("noop", "step", "pipelined", "bulk")
BATCHED = ("batched", "actors")
CALLS = UNBATCHED + BATCHED
STREAMS = ("generators", "steps")
COLLECTING = ("cartpole", "arrays")
TRAINING = (*COLLECTING, "learn")
# Restarts come before envs, since an actor imports Gymnasium once its parent has.
WORKLOADS = (*CALLS, *STREAMS, "restart", "envs", *TRAINING)

# Takes a workload and the seconds to spend, and returns the seconds of one operation.
Runner = Callable[[str, float], float]


@dataclass(frozen=True)
class System:
    name: str
    starter: str  # A function of bench.field.systems that returns a Runner.
    package: str
    workloads: tuple[str, ...]
    usage: str
    environment: str | None = None  # Its own, if it cannot share the project's.

    def version(self) -> str | None:
        """None if it is not installed."""
        path = sys.path
        if self.environment:
            if not environments.python(self.environment).exists():
                return None
            path = [str(environments.packages(self.environment)), *path]
        found = metadata.distributions(name=self.package, path=path)
        return next((each.version for each in found), None)

    def start(self) -> Runner:
        module, function = self.starter.split(":")
        runner: Runner = getattr(import_module(f"bench.field.systems.{module}"), function)()
        return runner


# In running order. Oxcart and what it is compared with are neighbours in time.
_ROWS: list[tuple[Any, ...]] = [
    ("gym-sync", "gym_envs:sync", "gymnasium", ("envs",), "SyncVectorEnv"),
    ("memcpy", "limits:memcpy", "numpy", ("bulk",), "a limit: one copy into warm memory"),
    (
        "oxcart",
        "oxcart_peers:default",
        "oxcart",
        (*CALLS, *STREAMS, "restart", "envs"),
        "defaults; envs on two workers; restarts with retries",
    ),
    ("zmq", "zeromq:tcp", "pyzmq", CALLS, "TCP, pickle 5, a loop that batches what has arrived"),
    ("oxcart-tcp", "oxcart_peers:tcp", "oxcart", CALLS + STREAMS, 'transport="tcp"'),
    ("raw-tcp", "limits:raw_tcp", "numpy", ("bulk",), "a limit: bare bytes into warm memory"),
    ("zmq-ipc", "zeromq:ipc", "pyzmq", CALLS, "as zmq, on a Unix socket"),
    ("torch-rpc", "torch_rpc:start", "torch", CALLS, "TensorPipe; batches by async_execution"),
    ("portal", "portal_rpc:start", "portal", CALLS, "Server; full batches by BatchServer"),
    ("monarch", "monarch_actors:start", "torchmonarch", UNBATCHED, "one actor; it has no batcher"),
    (
        "ray",
        "ray_actors:plain",
        "ray",
        (*UNBATCHED, "restart"),
        "one actor, no task events; it has no batcher; max_restarts with max_task_retries",
    ),
    ("ray-compiled", "ray_actors:compiled", "ray", UNBATCHED, "that actor in a compiled graph"),
    (
        "ray-serve",
        "ray_serve:start",
        "ray",
        BATCHED + STREAMS,
        "serve.batch behind a handle, without HTTP",
    ),
    ("litserve", "lit_serve:start", "litserve", STREAMS, "stream=True and fast_queue, by aiohttp"),
    (
        "torchrl",
        "torchrl_server:start",
        "torchrl",
        ("step", "bulk", *BATCHED),
        "InferenceServer on ProcessSlotTransport, which has no empty call",
        "torchrl",
    ),
    ("gym-async", "gym_envs:in_processes", "gymnasium", ("envs",), "a process for each env"),
    ("gym-numpy", "gym_envs:in_numpy", "gymnasium", ("envs",), "CartPole rewritten on arrays"),
    ("envpool", "envpool_envs:start", "envpool", ("envs",), "CartPole rewritten in C++"),
    ("loop", "oxcart_rollouts:loop", "gymnasium", COLLECTING, "a plain loop over a vector env"),
    ("rollout", "oxcart_rollouts:workers", "oxcart", COLLECTING, 'inference="workers", ahead=1'),
    (
        "central",
        "oxcart_rollouts:central",
        "oxcart",
        TRAINING,
        'Rollout with inference="central", ahead=1; learns by examples/ppo.py',
    ),
    (
        "sb3",
        "sb3_ppo:published",
        "stable-baselines3",
        ("cartpole", "learn"),
        "PPO on DummyVecEnv; learns with the RL Zoo's settings",
    ),
    ("sb3-retuned", "sb3_ppo:retuned", "stable-baselines3", ("learn",), "the example's settings"),
    (
        "torchrl-ppo",
        "torchrl_collectors:start",
        "torchrl",
        ("cartpole", "learn"),
        "an async MultiCollector; learns on one Collector, with the example's settings",
        "torchrl",
    ),
    (
        "sample-factory",
        "sample_factory_appo:start",
        "sample-factory",
        TRAINING,
        "batched, double-buffered sampling; learns with the flags of its CartPole example",
        "sample-factory",
    ),
    (
        "rllib",
        "rllib_ppo:start",
        "ray",
        ("cartpole", "learn"),
        "PPO on two env runners; learns with the settings of its CartPole example",
        "rllib",
    ),
]
SYSTEMS = {row[0]: System(*row) for row in _ROWS}
