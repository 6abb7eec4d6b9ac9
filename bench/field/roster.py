"""Who races, and in which workloads."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata

UNBATCHED = ("noop", "step", "pipelined", "bulk")
BATCHED = ("batched", "actors")
CALLS = UNBATCHED + BATCHED
STREAMS = ("generators", "steps")
WORKLOADS = (*CALLS, *STREAMS, "envs")

# Takes a workload and the seconds to spend, and returns the seconds of one operation.
Runner = Callable[[str, float], float]


@dataclass(frozen=True)
class System:
    name: str
    starter: str  # A function of bench.field.systems that returns a Runner.
    package: str
    workloads: tuple[str, ...]
    usage: str

    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return None

    def start(self) -> Runner:
        module, function = self.starter.split(":")
        runner: Runner = getattr(import_module(f"bench.field.systems.{module}"), function)()
        return runner


# In running order. Oxcart and what it is compared with are neighbours in time.
_ROWS = [
    ("gym-sync", "gym_envs:sync", "gymnasium", ("envs",), "SyncVectorEnv"),
    ("memcpy", "limits:memcpy", "numpy", ("bulk",), "a limit: one copy into warm memory"),
    ("oxcart", "oxcart_peers:default", "oxcart", WORKLOADS, "defaults; envs on two workers"),
    ("zmq", "zeromq:tcp", "pyzmq", CALLS, "TCP, pickle 5, a loop that batches what has arrived"),
    ("oxcart-tcp", "oxcart_peers:tcp", "oxcart", CALLS + STREAMS, 'transport="tcp"'),
    ("raw-tcp", "limits:raw_tcp", "numpy", ("bulk",), "a limit: bare bytes into warm memory"),
    ("zmq-ipc", "zeromq:ipc", "pyzmq", CALLS, "as zmq, on a Unix socket"),
    ("torch-rpc", "torch_rpc:start", "torch", CALLS, "TensorPipe; batches by async_execution"),
    ("portal", "portal_rpc:start", "portal", CALLS, "Server; full batches by BatchServer"),
    ("monarch", "monarch_actors:start", "torchmonarch", UNBATCHED, "one actor; it has no batcher"),
    ("ray", "ray_actors:plain", "ray", UNBATCHED, "one actor, no task events; it has no batcher"),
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
    ),
    ("gym-async", "gym_envs:in_processes", "gymnasium", ("envs",), "a process for each env"),
    ("gym-numpy", "gym_envs:in_numpy", "gymnasium", ("envs",), "CartPole rewritten on arrays"),
    ("envpool", "envpool_envs:start", "envpool", ("envs",), "CartPole rewritten in C++"),
]
SYSTEMS = {row[0]: System(*row) for row in _ROWS}
