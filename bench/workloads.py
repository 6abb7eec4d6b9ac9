"""The measurements. Each checks its answers, and returns seconds per call."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import torch

from bench import functions
from bench.contenders import Client
from bench.timing import typical_seconds

BULK_BYTES = 64 << 20
IN_FLIGHT = 128
ENVS = 32


def noop(client: Client, budget: float) -> float:
    assert client.call("nothing") is None
    return typical_seconds(lambda: client.call("nothing"), budget)


def observation() -> dict[str, torch.Tensor]:
    """What an Atari env gives at each step."""
    frames = torch.randint(256, (4, 84, 84), dtype=torch.uint8)
    return {"frames": frames, "reward": torch.tensor([0.25]), "done": torch.tensor([True])}


def step(client: Client, budget: float) -> float:
    tree = {key: client.leaf(tensor) for key, tensor in observation().items()}
    answer = client.call("act", tree)
    assert (answer["value"].tolist(), answer["reset"].tolist()) == ([0.25], [True])
    del answer  # Ray's compiled graphs cannot answer again while a view of their buffer lives.
    return typical_seconds(lambda: client.call("act", tree), budget)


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


def in_flight(client: Client, budget: float, name: str, *args: object) -> tuple[float, list[Any]]:
    """Gives the seconds per call, and the last answers."""
    pending = deque(client.submit(name, *args) for _ in range(IN_FLIGHT))

    def replace_calls(count: int) -> None:
        for _ in range(count):
            pending.popleft()()
            pending.append(client.submit(name, *args))

    # Whole batches, since some servers answer no others, and fewer of them for a slow system.
    replace_calls(IN_FLIGHT)
    slow = timeit(partial(replace_calls, IN_FLIGHT), number=1) > 0.03
    count = IN_FLIGHT * (1 if slow else 8)
    seconds = typical_seconds(partial(replace_calls, count), budget) / count
    return seconds, [wait() for wait in pending]


def pipelined(client: Client, budget: float) -> float:
    seconds, answers = in_flight(client, budget, "nothing")
    assert answers == [None] * IN_FLIGHT
    return seconds


def check_model(row: torch.Tensor, answer: Any) -> None:
    np.testing.assert_allclose(np.asarray(answer), functions.model(row).numpy(), atol=1e-4)


def batched(client: Client, budget: float) -> float:
    row = torch.randn(functions.FEATURES)
    seconds, answers = in_flight(client, budget, "model", client.leaf(row))
    for answer in answers:
        check_model(row, answer)
    return seconds


def envs(pool: Any, budget: float) -> float:
    """A step of a pool of `ENVS` CartPoles that has been reset."""
    actions = np.arange(ENVS) % 2
    states, rewards, *_ = pool.step(actions)
    assert (rewards == 1).all()
    assert ((states[:, 1] > 0) == actions).all()  # Each cart moves the way that it was pushed.
    return typical_seconds(lambda: pool.step(actions), budget)
