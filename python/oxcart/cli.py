"""The `oxcart` command."""

import argparse
import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import oxcart


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="oxcart", description=oxcart.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="train an agent on CartPole, with actors in other processes",
        description="Trains on CartPole-v1 until the mean return of 100 episodes reaches 400. "
        "Exits with 1 if time runs out first.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    demo.add_argument("--seed", type=_seed, default=0, help="of the model and the environments")
    demo.add_argument("--seconds", type=_seconds, default=120, help="when to give up")
    demo.add_argument("--plot", type=_new_file, default="oxcart-demo.png", help="the PNG to write")
    broker = commands.add_parser(
        "broker",
        help="run a broker, which tells the members of groups about each other",
        description="Runs until it is stopped. Its token is OXCART_TOKEN.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    broker.add_argument("address", nargs="?", default="127.0.0.1:4411", help="to listen on")
    broker.add_argument("--name", default="broker", help="of its peer")
    broker.add_argument("--dead-after", type=_seconds, default=10, help="seconds of silence")
    broker.add_argument("--insecure", action="store_true", help="listen widely with no token")
    args = parser.parse_args(argv)
    try:
        if args.command == "broker":
            return _broker(args.address, args.name, args.dead_after, args.insecure)
        return _demo(args.seed, args.seconds, args.plot)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (oxcart.Error, OSError, ValueError) as error:
        print(f"oxcart: {error}", file=sys.stderr)
        return 1


def _broker(address: str, name: str, dead_after: float, insecure: bool) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with oxcart.Peer(name, insecure=insecure, limits=oxcart.Limits(dead_after=dead_after)) as peer:
        oxcart.Broker(peer)
        print(f"The broker listens on {peer.listen(address)}", flush=True)
        while True:
            time.sleep(0.2)  # A signal that another thread takes is acted on only when this wakes.


def _demo(seed: int, seconds: float, plot: Path) -> int:
    # Imported here, so that `--help` does not wait for Gymnasium and Matplotlib.
    from oxcart.demo.progress import GOAL, Progress
    from oxcart.demo.train import ACTORS, train

    print(f"Starting {ACTORS} actors on CartPole-v1. The goal is a return of {GOAL}.", flush=True)
    progress = Progress(seconds)
    train(progress, seed)
    verdict = "Learned" if progress.has_learned() else "Did not learn"
    print(f"{verdict}: a mean return of {progress.mean_return:.0f} after {progress.seconds:.0f} s.")
    progress.plot(plot)
    print(f"The learning curve is in {plot}")
    return 0 if progress.has_learned() else 1


def _seed(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2**32 - 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _new_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path
