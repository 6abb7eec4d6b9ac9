"""The replay that replay-1.oxcart was saved from."""

from pathlib import Path

import numpy as np
import torch

import oxcart

SAVED_REPLAY = Path(__file__).with_name("replay-1.oxcart")


def make_replay():
    replay = oxcart.Replay(12, window=2, alpha=1, min_size=2, samples_per_insert=50, seed=7)
    for first in 0, 100, 200:
        unroll = {
            "obs": {"pixels": torch.arange(first, first + 16, dtype=torch.uint8).view(4, 2, 2)},
            "reward": np.arange(first, first + 6.0).reshape(3, 2),
            "valid": torch.tensor([[True, True], [False, True], [True, True]]),
            "state": (torch.full((1, 2), first, dtype=torch.bfloat16), None),
        }
        replay.add(unroll, [[1, 2], [3, 4]])
    replay.sample(5)
    replay.update([0, 6, 7], [1, 0, 8])
    return replay
