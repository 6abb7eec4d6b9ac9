"""What the servers run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_BATCH = 64
FEATURES = 128
STREAM_ITEMS = 100

torch.manual_seed(0)  # Every process has the same weights, so that a client can check its answers.
model = nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 16)).requires_grad_(False)


def nothing() -> None:
    pass


def act(observation: dict[str, Any]) -> dict[str, Any]:
    """Computes nothing, so that only moving the trees is timed."""
    return {"value": observation["reward"], "reset": observation["done"]}


def count(first: int) -> Iterator[int]:
    yield from range(first, first + STREAM_ITEMS)


def count_together(firsts: np.ndarray) -> Iterator[list[int]]:
    """`count`, for servers whose batches stay together from the first step to the last."""
    for step in range(STREAM_ITEMS):
        yield (firsts + step).tolist()


def touch_pages(data: Tensor) -> int:
    """Memory that is only mapped, and not yet there, is paid for here."""
    return int(data[::4096].sum())
