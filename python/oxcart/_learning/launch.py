"""Reads a process's place in a job from the variables that its launcher has set."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from typing import NamedTuple

from oxcart._learning.broker_port import BrokerPort

_DEFAULT_PORT = 4411
_LOOPBACK = "127.0.0.1"
_SLURM_STEP = "SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_STEP_ID"


@dataclass(frozen=True)
class Placement:
    """rank, world_size, local_rank: as the launcher counts them.

    broker: the address at which all ranks find the broker.
    serves_broker: where this process is to listen with a Broker. None on every rank but 0, and on
        all if OXCART_BROKER names one that runs elsewhere.
    host: the address at which other hosts reach this one, to listen on or advertise.
    """

    rank: int
    world_size: int
    local_rank: int
    broker: str
    serves_broker: str | None
    host: str


class _Job(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    first_host: str | None = None  # None if there is no other.
    port: BrokerPort | None = None  # None with no launcher.


def placement() -> Placement:
    """This process's place under torchrun or Slurm's srun. With neither, it is rank 0 of 1.

    On a host other than rank 0's, it waits for that rank to call it too.
    """
    job = _torchrun_job() or _slurm_job() or _Job()
    ranks = job.rank, job.world_size, job.local_rank
    if job.rank >= job.world_size:
        raise ValueError(f"the launcher gives rank {job.rank} of only {job.world_size}")

    if elsewhere := os.environ.get("OXCART_BROKER", "").strip():
        host = elsewhere.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        if not host:
            raise ValueError(f"OXCART_BROKER must be host:port, not {elsewhere!r}")
        return Placement(*ranks, elsewhere, None, _route_to(host)[0])

    host = job.first_host or _LOOPBACK
    own, theirs = _route_to(host)
    is_loopback = ipaddress.ip_address(own).is_loopback
    # Debian gives a host's own name a loopback address, where the other hosts would not find it.
    bound = _LOOPBACK if not job.first_host else "::" if ":" in own else "0.0.0.0"
    if not job.port:
        port = _DEFAULT_PORT
    elif job.rank == 0 or is_loopback or own == theirs:
        port = job.port.settle(bound)
        if job.rank == 0:
            job.port.publish(port, bound if job.first_host else None)
    else:
        port = job.port.fetch(theirs)
    serves = _join(bound, port) if job.rank == 0 else None
    return Placement(*ranks, _join(host, port), serves, host if is_loopback else own)


def _torchrun_job() -> _Job | None:
    """It comes first, since srun may have started torchrun."""
    if "RANK" not in os.environ:
        return None
    rank, size, local_rank = _integer("RANK"), _integer("WORLD_SIZE"), _local("LOCAL_RANK")
    host, port = _text("MASTER_ADDR"), _integer("MASTER_PORT")
    is_one_host = size in (1, _local("LOCAL_WORLD_SIZE")) or host in ("localhost", _LOOPBACK, "::1")
    broker_port = BrokerPort(f"the job with MASTER_PORT={port}", taken=port)
    return _Job(rank, size, local_rank, None if is_one_host else host, broker_port)


def _slurm_job() -> _Job | None:
    step = [f"{name}={_text(name)}" for name in _SLURM_STEP if os.environ.get(name)]
    broker_port = BrokerPort(f"the step with {' '.join(step)}")
    if "SLURM_STEP_NODELIST" not in os.environ:
        return _Job(port=broker_port) if step else None  # A batch script, as of a job array.
    _integer("SLURM_JOB_ID")
    ranks = _integer("SLURM_PROCID"), _integer("SLURM_STEP_NUM_TASKS"), _local("SLURM_LOCALID")
    host = _first_host(_text("SLURM_STEP_NODELIST"))
    return _Job(*ranks, None if _local("SLURM_STEP_NUM_NODES") == 1 else host, broker_port)


def _text(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise ValueError(f"the launcher has not set {name}")
    return value


def _integer(name: str) -> int:
    if not (value := _text(name)).isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def _local(name: str) -> int:
    return _integer(name) if name in os.environ else 0


def _first_host(hosts: str) -> str:
    """Of a list like "rack[1-2]-gpu[07,11-13],login"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def _route_to(host: str) -> tuple[str, str]:
    """The IP addresses of both ends. Connecting a UDP socket sends nothing, but picks them."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0]), str(address[0])
    except OSError as error:
        raise OSError(f"there is no way to the broker's host {host!r}: {error}") from error


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
