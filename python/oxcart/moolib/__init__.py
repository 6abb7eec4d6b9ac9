"""moolib's Python API, over Oxcart. `install` lets programs import it as `moolib`."""

from oxcart._optional import extra

with extra("torch"):
    from oxcart.moolib._accumulator import Accumulator
    from oxcart.moolib._all_reduce import AllReduce
    from oxcart.moolib._batcher import Batcher
    from oxcart.moolib._broker import Broker
    from oxcart.moolib._env_pool import EnvPool, EnvRunner, EnvStepper, EnvStepperFuture
    from oxcart.moolib._futures import Future, RpcError
    from oxcart.moolib._group import Group
    from oxcart.moolib._install import install
    from oxcart.moolib._log import set_log_level, set_logging
    from oxcart.moolib._queue import Queue
    from oxcart.moolib._requests import RpcDeferredReturn
    from oxcart.moolib._rpc import Rpc, create_uid
    from oxcart.moolib._threads import set_max_threads

__all__ = [
    "Accumulator",
    "AllReduce",
    "Batcher",
    "Broker",
    "EnvPool",
    "EnvRunner",
    "EnvStepper",
    "EnvStepperFuture",
    "Future",
    "Group",
    "Queue",
    "Rpc",
    "RpcDeferredReturn",
    "RpcError",
    "create_uid",
    "install",
    "set_log_level",
    "set_logging",
    "set_max_threads",
]
