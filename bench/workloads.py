"""The measurements. Each checks its answers, and returns seconds per call."""

from collections import deque

import numpy as np
import torch

from bench import functions
from bench.contenders import Client
from bench.timing import typical_seconds

BULK_BYTES = 64 << 20
IN_FLIGHT = 128


def noop(client: Client, budget: float) -> float:
    assert client.call("nothing") is None
    return typical_seconds(lambda: client.call("nothing"), budget)


def _bulk_data() -> torch.Tensor:
    return torch.arange(BULK_BYTES // 8).view(torch.uint8)


def bulk(client: Client, budget: float) -> float:
    data = _bulk_data().add_(1)
    leaf = client.leaf(data)
    assert client.call("touch_pages", leaf) == functions.touch_pages(data)
    return typical_seconds(lambda: client.call("touch_pages", leaf), budget)


def bulk_limit(budget: float) -> float:
    """One memcpy into warm memory, within this process."""
    source, target = _bulk_data(), _bulk_data()

    def copy() -> None:
        np.copyto(target.numpy(), source.numpy())
        functions.touch_pages(target)

    return typical_seconds(copy, budget)


def batched(client: Client, budget: float) -> float:
    row = torch.randn(functions.FEATURES)
    leaf, turns = client.leaf(row), 1000
    pending = deque(client.submit("model", leaf) for _ in range(IN_FLIGHT))

    def replace_calls() -> None:
        for _ in range(turns):
            pending.popleft()()
            pending.append(client.submit("model", leaf))

    seconds = typical_seconds(replace_calls, budget) / turns
    expected = functions.model(row).numpy()
    for wait in pending:
        np.testing.assert_allclose(np.asarray(wait()), expected, atol=1e-4)
    return seconds
