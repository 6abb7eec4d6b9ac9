"""Reads a process's place in a job from the variables that its launcher has set."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass

_DEFAULT_PORT = 4411
# Below the range from which Linux picks ports for outgoing connections.
_SLURM_PORTS = range(20_000, 30_000)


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


def placement() -> Placement:
    """This process's place under torchrun or Slurm's srun. With neither, it is rank 0 of 1."""
    if "RANK" in os.environ:  # First, since srun may have started torchrun.
        rank, world_size, local_rank = (
            _integer("RANK"),
            _integer("WORLD_SIZE"),
            _local("LOCAL_RANK"),
        )
        host, port = _text("MASTER_ADDR"), _integer("MASTER_PORT") + 1  # That one is torch's.
        is_one_host = _local("LOCAL_WORLD_SIZE") == world_size
    elif "SLURM_STEP_NODELIST" in os.environ:
        rank, world_size = _integer("SLURM_PROCID"), _integer("SLURM_STEP_NUM_TASKS")
        local_rank, host = _local("SLURM_LOCALID"), _first_host(_text("SLURM_STEP_NODELIST"))
        port = _SLURM_PORTS[_integer("SLURM_JOB_ID") % len(_SLURM_PORTS)]
        is_one_host = _local("SLURM_STEP_NUM_NODES") == 1
    else:
        rank, world_size, local_rank, is_one_host = 0, 1, 0, True
        host, port = "127.0.0.1", _DEFAULT_PORT
    if rank >= world_size:
        raise ValueError(f"the launcher gives rank {rank} of only {world_size}")

    if elsewhere := os.environ.get("OXCART_BROKER", "").strip():
        host = elsewhere.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        if not host:
            raise ValueError(f"OXCART_BROKER must be host:port, not {elsewhere!r}")
        return Placement(rank, world_size, local_rank, elsewhere, None, _host_towards(host))
    if is_one_host:
        host = "127.0.0.1"
    own = _host_towards(host)
    # Debian gives a host's own name a loopback address, where the other hosts would not find it.
    bound = host if is_one_host else "::" if ":" in own else "0.0.0.0"
    if not is_one_host and ipaddress.ip_address(own).is_loopback:
        own = host
    serves = _join(bound, port) if rank == 0 else None
    return Placement(rank, world_size, local_rank, _join(host, port), serves, own)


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


def _host_towards(host: str) -> str:
    """Connecting a UDP socket sends nothing, but picks the route."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OSError(f"there is no way to the broker's host {host!r}: {error}") from error


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
