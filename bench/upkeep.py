"""How a peer holds up over many calls."""

import os
import time

import numpy as np
import torch

from bench import functions
from bench.contenders import Client
from bench.processes import holdings
from bench.workloads import IN_FLIGHT


def median_and_p99(client: Client, calls: int) -> list[float]:
    times = np.empty(calls)
    for index in range(calls):
        start = time.perf_counter()
        client.call("nothing")
        times[index] = time.perf_counter() - start
    return [float(seconds) for seconds in np.quantile(times, [0.5, 0.99])]


def growth(client: Client, server: int, calls: int) -> tuple[int, int]:
    """The resident bytes and the descriptors that both processes gain over so many calls."""
    row, block = torch.ones(functions.FEATURES), torch.ones(1 << 16, dtype=torch.uint8)

    def run(count: int) -> list[tuple[int, int]]:
        for _ in range(count // IN_FLIGHT):
            pending = [client.submit("model", row) for _ in range(IN_FLIGHT - 2)]
            client.call("nothing")
            client.call("touch_pages", block)
            for wait in pending:
                wait()
        return [holdings(pid) for pid in (os.getpid(), server)]

    before, after = torch.tensor(run(calls // 10)), torch.tensor(run(calls))
    memory, descriptors = (after - before).sum(0).tolist()
    return memory, descriptors
