"""The measurements. Each checks its answers, and returns seconds per call."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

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


def beside_transfers(client: Client, size: int) -> list[float]:
    """The median, p99 and longest time of empty calls, while the same link moves large tensors."""
    data = torch.ones(size, dtype=torch.uint8)

    def transfer() -> None:
        for _ in range(2):
            assert client.call("touch_pages", data) == len(data[::4096])
            assert client.submit("touch_pages", data)() == len(data[::4096])

    times: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        transfers = pool.submit(transfer)
        while not (times and transfers.done()):
            time.sleep(0.001)  # Or the calls that meet no delay would outnumber the rest.
            start = time.perf_counter()
            client.call("nothing")
            times.append(time.perf_counter() - start)
        transfers.result()
    return [float(seconds) for seconds in np.quantile(times, [0.5, 0.99, 1.0])]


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
