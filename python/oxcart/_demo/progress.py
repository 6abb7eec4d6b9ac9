"""Follows a run: says how it is going and when it is over, and plots it."""

import time
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

GOAL = 400
EPISODES = 100


class Progress:
    def __init__(self, max_seconds: float, keeps_going: bool) -> None:
        self.keeps_going = keeps_going
        self.max_seconds = max_seconds
        self.seconds = 0.0
        self.steps = 0
        self.returns: deque[float] = deque(maxlen=EPISODES)
        self.curve: list[tuple[int, float]] = []
        self._start = time.monotonic()
        self._shown: tuple[float, int] | None = None  # The seconds and steps of the last line.

    @property
    def mean_return(self) -> float:
        return fmean(self.returns or [0])

    def has_learned(self) -> bool:
        return len(self.returns) == EPISODES and self.mean_return >= GOAL

    def is_over(self) -> bool:
        return (self.has_learned() and not self.keeps_going) or self.seconds >= self.max_seconds

    def add(self, batch: dict[str, Any], stats: dict[str, Any]) -> None:
        self.seconds = time.monotonic() - self._start
        self.steps += batch["reward"].numel()
        self.returns += batch["episode_return"][batch["terminated"] | batch["truncated"]].tolist()
        if self.returns:
            self.curve.append((self.steps, self.mean_return))
        if self._shown is None:
            self._shown = self.seconds, self.steps
        elif self.seconds - self._shown[0] >= 0.5 or self.is_over():
            rate = (self.steps - self._shown[1]) / (self.seconds - self._shown[0])
            self._shown = self.seconds, self.steps
            links = "+".join(sorted({link["transport"] for link in stats["links"].values()}))
            print(
                f"{self.seconds:5.1f} s {self.steps:10,} steps {rate:8,.0f} steps/s over {links}"
                f"   mean batch {stats['functions']['act']['mean_batch_size']:5.1f}"
                f"   return {self.mean_return:5.1f}",
                flush=True,
            )

    def plot(self, path: Path) -> None:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot([steps for steps, _ in self.curve], [mean for _, mean in self.curve])
        axes.axhline(GOAL, color="grey", linestyle="--")
        axes.set(
            title="CartPole-v1",
            xlabel="environment steps",
            ylabel=f"mean return of the last {EPISODES} episodes",
            ylim=(0, 500),
        )
        figure.savefig(path, format="png")
