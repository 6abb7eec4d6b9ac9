"""The workloads of reinforcement learning.

`cartpole` and `arrays` only collect steps, with a network like that of bench.experience.
`learn` trains on CartPole until the last 100 episodes have a mean return of 475. Its budget is
the time after which it gives up, and that is then its figure.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean

import torch

from bench import experience

GOAL, EPISODES = 475, 100


def seconds_per_step(batches: Iterator[int], budget: float) -> float:
    """Some systems take most of a second over a batch, and queue several as they start."""
    return experience.seconds_per_step(batches, 4 * budget, warm_up=2 * budget)


def seed() -> int:
    """Differs from round to round."""
    return torch.initial_seed()


class Progress:
    """Times `learn` from the first report, so a system's start-up is free."""

    def __init__(self, budget: float) -> None:
        self.seconds = budget
        self._returns = deque([0.0] * EPISODES, maxlen=EPISODES)
        self._start: float | None = None

    def is_over(self, new_returns: Iterable[float]) -> bool:
        self._start = self._start or time.perf_counter()
        elapsed = time.perf_counter() - self._start
        self._returns += new_returns
        if (mean := fmean(self._returns)) >= GOAL:
            self.seconds = min(self.seconds, elapsed)
        if is_over := elapsed >= self.seconds:
            print(f"The mean return is {mean:.0f}.", flush=True)
        return is_over
