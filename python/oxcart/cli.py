"""The `oxcart` command."""

import argparse
import signal
import sys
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
    args = parser.parse_args(argv)
    try:
        return _demo(args.seed, args.seconds, args.plot)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (oxcart.Error, OSError) as error:
        print(f"oxcart: {error}", file=sys.stderr)
        return 1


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
