"""How long an actor that uses only NumPy takes to give its first answer, and the memory it takes.

python -m bench.spawning [module to import first, such as torch ...]
"""

import importlib
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

import oxcart

ROUNDS = 5


class Adder:
    def add(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        return x + 1

    def look(self) -> tuple[float, bool]:
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return int(peak) * 1024 / 1e6, "torch" in sys.modules


def measure(actors: ExitStack) -> tuple[float, float, bool]:
    start = time.perf_counter()
    actor = actors.enter_context(oxcart.spawn(Adder))
    actor.add(np.ones(2))
    seconds = time.perf_counter() - start
    megabytes, has_torch = actor.look()
    return seconds, megabytes, has_torch


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    first, second = [], []
    for _ in range(ROUNDS):
        with ExitStack() as actors:
            first.append(measure(actors))  # This one starts the fork server.
            second.append(measure(actors))
    print("| Actor | To its first answer | Peak resident memory | Imports torch |")
    print("|---|---|---|---|")
    for name, samples in ("The first", first), ("One beside it", second):
        seconds, megabytes, has_torch = zip(*samples, strict=True)
        cells = f"{median(seconds):.3f} s", f"{max(megabytes):.0f} MB", any(has_torch)
        print("|", " | ".join(map(str, (name, *cells))), "|")


if __name__ == "__main__":
    main()
