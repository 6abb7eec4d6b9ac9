"""Counts a run's frames and returns, and shows them: live, in a file, and as a plot."""

import hashlib
import json
import math
import time
from contextlib import suppress
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from torch import nn

import oxcart

from .options import Options

EPISODES = 100
SHOW_EVERY = 2.0  # Seconds.


class Progress:
    """Every learner counts the whole run's frames. Only the chief is given its returns."""

    def __init__(self, options: Options, name: str) -> None:
        options.folder.mkdir(parents=True, exist_ok=True)
        self._options = options
        self._file = options.folder / f"metrics-{name}.jsonl"
        self._frames = 0
        self._scores: list[float] = []
        self._final_scores: list[float] = []  # Those that reached the goal.
        self._start = self._shown_at = time.monotonic()
        self._unshown_frames = 0

    def state_dict(self) -> dict[str, int]:
        return {"frames": self._frames}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._frames = state["frames"]

    def share_left(self) -> float:
        return max(0.0, 1 - self._frames / self._options.frames)

    def is_finished(self) -> bool:
        if len(scores := self._scores) == EPISODES and fmean(scores) >= self._options.goal:
            self._final_scores = scores
        return (
            bool(self._final_scores)
            or self._frames >= self._options.frames
            or time.monotonic() - self._start >= self._options.seconds
        )

    def add_scores(self, scores: list[float]) -> None:
        """For one other thread, which is why the list is replaced and never changed."""
        self._scores = (self._scores + scores)[-EPISODES:]

    def add_step(
        self, accumulator: oxcart.Accumulator, agent: nn.Module, learners: int, is_shown: bool
    ) -> None:
        frames, now = accumulator.samples * self._options.unroll, time.monotonic()
        self._frames += frames
        self._unshown_frames += frames
        if accumulator.version % self._options.record_every == 0:
            self._record(accumulator.version, agent, learners)
        if now - self._shown_at < SHOW_EVERY:
            return
        if is_shown:
            print(
                f"version {accumulator.version:7,}  frames {self._frames:12,}  "
                f"{self._unshown_frames / (now - self._shown_at):8,.0f}/s  "
                f"return {self._mean_return():7.1f}  learners {learners}",
                flush=True,
            )
        self._shown_at, self._unshown_frames = now, 0

    def conclude(self) -> None:
        print(
            f"Done: a mean return of {self._mean_return():.1f} over {len(self._scores)} episodes, "
            f"after {self._frames:,} frames and {time.monotonic() - self._start:.0f} s.",
            flush=True,
        )

    def plot(self) -> None:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for file in sorted(self._options.folder.glob("metrics-*.jsonl")):
            points = []
            for line in file.read_text().splitlines():
                with suppress(ValueError):  # A kill may have cut it short.
                    row = json.loads(line)
                    points.append((row["frames"], row["return"]))
            axes.plot(*zip(*points, strict=True), color="tab:blue", linewidth=1)
        axes.set_title(self._options.env, parse_math=False)
        axes.set(xlabel="frames", ylabel=f"mean return of {EPISODES} episodes")
        figure.savefig(self._options.folder / "returns.png", dpi=120)

    def _mean_return(self) -> float:
        return fmean(self._final_scores or self._scores) if self._scores else math.nan

    def _record(self, version: int, agent: nn.Module, learners: int) -> None:
        weights = nn.utils.parameters_to_vector(agent.parameters()).numpy(force=True)
        row: dict[str, Any] = {
            "time": round(time.time(), 3),
            "version": version,
            "frames": self._frames,
            "return": self._mean_return() if self._scores else None,
            "learners": learners,
            "weights": hashlib.sha256(weights.tobytes()).hexdigest()[:16],
        }
        with self._file.open("a") as file:
            print(json.dumps(row), file=file)
