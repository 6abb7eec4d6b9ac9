"""One process of a run: its peer, and how it learns that the run is over."""

import secrets
import signal
import sys
import threading
from collections.abc import Callable

import gymnasium
import torch

import oxcart

from .actor import act
from .learner import learn
from .options import Options


def run_cleanly(work: Callable[..., None], *args: object) -> None:
    """Ends the process with one line for a mistake of the user's, and none for Ctrl-C."""
    try:
        work(*args)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ValueError, OSError, ImportError, oxcart.Error, gymnasium.error.Error) as error:
        sys.exit(f"impala: {error}")


def make_peer(name: str, options: Options) -> oxcart.Peer:
    limits = oxcart.Limits(dead_after=options.dead_after)
    return oxcart.Peer(name, insecure=options.insecure, limits=limits)


def serve_broker(options: Options, address: str) -> str:
    """Returns its address. It runs until this process ends."""
    peer = make_peer("broker", options)
    oxcart.Broker(peer)
    return peer.listen(address)


def play(role: str, options: Options, broker: str, rank: int | None, local_rank: int = 0) -> None:
    """A process that has no rank gets a random one, and so envs unlike any other's."""
    torch.set_num_threads(1)  # The cores are shared out by process.
    number = secrets.randbelow(10**6) if rank is None else rank
    with make_peer(f"{role}-{number}", options) as peer:
        stop = threading.Event()
        peer.define("stop", stop.set)
        peer.connect(broker)
        if role == "actor":
            act(peer, options, (options.seed * 10**6 + number) * options.envs, stop)
        else:
            learn(peer, options, _device(options.device, local_rank), stop)


def _device(name: str, local_rank: int) -> torch.device:
    kind, _, index = name.strip().partition(":")
    if kind == "cpu":
        return torch.device(kind)
    if kind != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"--device is {name!r}, which this host does not have")
    return torch.device(kind, int(index) if index else local_rank % torch.cuda.device_count())
