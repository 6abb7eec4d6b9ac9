"""The workloads of bench.replay. They need only NumPy, so Reverb's interpreter has them too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = dict[str, NDArray[Any]]

ALPHA = 0.6
DRAWS = {"priorities": 256, "frames": 64}
# Each draw of "priorities" is followed by an update to these.
PRIORITIES = np.random.default_rng(0).random(DRAWS["priorities"], np.float32) + np.float32(0.1)


def make_rows(workload: str, count: int) -> Rows:
    """Transitions of 76 bytes, or stacks of frames of 28 kB."""
    rng = np.random.default_rng(0)
    if workload == "frames":
        return {"obs": rng.integers(256, size=(count, 4, 84, 84), dtype=np.uint8)}
    widths = {"obs": 8, "next_obs": 8, "action": 2, "reward": 1}
    return {name: rng.random((count, width), np.float32) for name, width in widths.items()}
