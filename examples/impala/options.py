"""The command line."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Options:
    env: str
    folder: Path
    seed: int
    frames: float
    seconds: float
    goal: float
    learners: int
    actors: int
    envs: int
    env_workers: int
    layout: str
    device: str
    role: str | None
    dead_after: float
    patience: float
    insecure: bool
    lstm: bool
    unroll: int
    batch_size: int
    learning_rate: float
    discount: float
    lam: float
    reward_scale: float
    entropy: float
    record_every: int
    save_every: float


def parse(arguments: list[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m examples.impala",
        description="Trains until the first of --frames, --seconds and --goal. Under torchrun or "
        "srun the first --learners ranks learn, and the rest act. MinAtar has some other defaults.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    count, amount = _number(int, 1), _number(float, 0)

    add = parser.add_argument_group("the run").add_argument
    add("--env", type=str.strip, default="CartPole-v1", help="a Gymnasium id; discrete actions")
    add("--folder", type=Path, default="runs/impala", help="for metrics and the checkpoint")
    add("--seed", type=_number(int, 0), default=0, help="of the model and the envs")
    add("--frames", type=amount, default=1e6, help="steps of envs to train on")
    add("--seconds", type=amount, default=math.inf, help="to train for")
    add("--goal", type=float, default=math.inf, help="the mean return of 100 episodes")
    add("--record-every", type=count, default=20, help="versions between rows of metrics")
    add("--save-every", type=amount, default=30, help="seconds between checkpoints")

    add = parser.add_argument_group("the processes").add_argument
    add("--learners", type=count, default=1, help="processes that train")
    add("--actors", type=count, default=2, help="processes that play, with no launcher")
    add("--envs", type=count, default=32, help="of each actor")
    add("--env-workers", type=count, default=1, help="processes that step an actor's envs")
    add("--layout", choices=["central", "local"], default="local", help="where the policy runs")
    add("--device", default="cpu", help="of the learners: cpu, cuda or cuda:N")
    add("--role", choices=["learner", "actor"], help="join the run at OXCART_BROKER as one process")
    add("--dead-after", type=amount, default=10, help="seconds until a silent peer is lost")
    add("--patience", type=amount, default=120, help="seconds to wait for a missing learner")
    add("--insecure", action="store_true", help="span hosts with no OXCART_TOKEN, and use Gloo")

    add = parser.add_argument_group("the algorithm").add_argument
    add("--lstm", action="store_true", help="give the agent a memory")
    add("--unroll", type=count, default=20, help="steps in an unroll")
    add("--batch-size", type=count, default=32, help="unrolls in a step, over all learners")
    add("--learning-rate", type=amount, default=2e-3, help="of Adam; it falls to 0 at --frames")
    add("--discount", type=amount, default=0.99, help="of rewards")
    add("--lam", type=amount, default=1.0, help="V-trace's lambda; lower trusts the values more")
    add("--reward-scale", type=amount, default=0.05, help="best where returns come to about 5")
    add("--entropy", type=amount, default=0.002, help="the weight of its bonus")
    given = parser.parse_args(arguments)
    if given.device != "cpu":
        parser.set_defaults(layout="central")
    if given.env.startswith("MinAtar/"):
        # Its rewards follow soon on their causes, and a longer horizon stops the exploring early.
        parser.set_defaults(envs=64, unroll=10, learning_rate=3e-3, discount=0.9, lam=0.6)
    return Options(**vars(parser.parse_args(arguments)))


def _number(kind: Callable[[str], Any], lowest: int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) >= lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return value

    return number
