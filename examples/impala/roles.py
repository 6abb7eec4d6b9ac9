"""One process of a run: its peer, and how it learns that the run is over."""

import secrets
import signal
import sys
import threading
from collections.abc import Callable

import gymnasium

import oxcart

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
    import torch  # Only here, since it takes seconds, and a process that starts others needs none.

    torch.set_num_threads(1)  # The cores are shared out by process.
    number = secrets.randbelow(10**6) if rank is None else rank
    with make_peer(f"{role}-{number}", options) as peer:
        stop = threading.Event()
        peer.define("stop", stop.set)
        peer.connect(broker)
        if role == "actor":
            from .actor import act

            act(peer, options, (options.seed * 10**6 + number) * options.envs, stop)
        else:
            from .learner import learn

            learn(peer, options, local_rank, stop)
