"""Drives round_trip.cc, so that C++ takes turns with the other systems."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.timing import Measure

PROGRAM = Path(__file__).parents[1] / "build/dev/bench/bench_round_trip"


@contextmanager
def round_trips() -> Iterator[dict[str, Measure]]:
    pipe = subprocess.PIPE
    with subprocess.Popen([PROGRAM], stdin=pipe, stdout=pipe, text=True) as process:

        def measure(what: str, budget: float) -> float:
            assert process.stdin and process.stdout
            print(what, budget, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield {"bare spinning": partial(measure, "spin"), "oxcart, C++": partial(measure, "call")}
