"""Timing, and comparing within one run."""

import time
from collections.abc import Callable
from statistics import median

# Takes seconds to spend, and returns the seconds of one operation.
Measure = Callable[[float], float]


def typical_seconds(work: Callable[[], object], budget: float) -> float:
    """The median of as many runs as fit the budget, after one to warm up."""
    work()
    samples: list[float] = []
    end = time.perf_counter() + budget
    while len(samples) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return median(samples)


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f} us"


def compare(
    title: str,
    unit: Callable[[float], str],
    systems: dict[str, Measure],
    rounds: int,
    budget: float = 0.15,
) -> None:
    """The systems take turns, so that a ratio compares neighbours in time. The last is the base."""
    seconds = [{name: measure(budget) for name, measure in systems.items()} for _ in range(rounds)]
    *_, base = systems
    print(f"\n{title}")
    for name in systems:
        ratio = median(turn[base] / turn[name] for turn in seconds)
        figure = unit(median(turn[name] for turn in seconds))
        print(f"  {name:14}{figure:>18}{ratio:9.2f} x {base}", flush=True)
