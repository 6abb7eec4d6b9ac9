"""Offers a server ten times the calls that it can serve, with and without max_queued."""

import argparse
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from statistics import median

import numpy as np

import oxcart
from bench.processes import server

OVERLOAD = 10
TIMEOUT = 0.1
MAX_QUEUED = 32
BATCH = 16


def work(x: object, amount: int) -> object:
    """Computes while it holds the GIL, which refusals must do without."""
    sum(range(amount))
    return x


def serve(parent: Connection) -> None:
    peer = oxcart.Peer("server", arrays="numpy")
    for suffix, limit in ("", MAX_QUEUED), (" unlimited", None):
        peer.define("plain" + suffix, lambda x: work(x, 60_000), max_queued=limit)
        batch = oxcart.Batching(BATCH)
        peer.define("batched" + suffix, lambda x: work(x, 300_000), batch=batch, max_queued=limit)
    parent.send(peer.listen())
    parent.recv()


def capacity(function: oxcart.RemoteFunction, row: np.ndarray, seconds: float) -> float:
    """Calls a second, while it always has enough and never too many."""
    start, count = time.perf_counter(), 0
    pending = deque(function.submit(row) for _ in range(2 * BATCH))
    while pending:
        pending.popleft().result()
        count += 1
        if time.perf_counter() < start + seconds:
            pending.append(function.submit(row))
    return count / (time.perf_counter() - start)


def flood(
    function: oxcart.RemoteFunction, row: np.ndarray, rate: float, seconds: float
) -> tuple[float, list[float]]:
    """Returns the results a second, and the times that another thread's refusals took."""

    def probe() -> list[float]:
        times = []
        while (began := time.perf_counter()) < start + seconds:
            if isinstance(function.submit(row).exception(), oxcart.Overloaded):
                times.append(time.perf_counter() - began)
            time.sleep(0.002)
        return times

    start = time.perf_counter()
    futures: list[oxcart.Future] = []
    with ThreadPoolExecutor(1) as pool:
        refusals = pool.submit(probe)
        while (elapsed := time.perf_counter() - start) < seconds:
            futures += [function.submit(row) for _ in range(int(rate * elapsed) - len(futures))]
            time.sleep(0.001)
        oxcart.wait(futures)
        elapsed = time.perf_counter() - start
    return sum(future.exception() is None for future in futures) / elapsed, refusals.result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overload", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    rounds = 1 if parser.parse_args().quick else 20
    row = np.zeros(128, np.float32)
    with server(serve) as (address, _), oxcart.Peer(arrays="numpy") as peer:
        peer.connect(address)
        patient, hasty = peer.remote("server"), peer.remote("server", timeout=TIMEOUT)
        for name in "plain", "batched":
            rates, shares, refusals = [], [], []
            for _ in range(rounds):
                rates.append(capacity(patient[f"{name} unlimited"], row, 0.3))
                served, times = flood(patient[name], row, OVERLOAD * rates[-1], 0.5)
                shares.append(served / rates[-1])
                refusals += times
            unlimited, _ = flood(hasty[f"{name} unlimited"], row, OVERLOAD * rates[-1], rounds / 10)
            usual, worst = np.percentile(refusals, [50, 99]) * 1e6
            print(f"\n{name}: {median(rates):,.0f} calls a second, offered {OVERLOAD} times that")
            print(f"  max_queued={MAX_QUEUED} completes {median(shares):.0%} of its capacity")
            print(f"  a refusal takes {usual:,.0f} us, and {worst:,.0f} us at p99")
            print(f"  no limit, and a timeout of {TIMEOUT} s: {unlimited / rates[-1]:.0%}")


if __name__ == "__main__":
    main()
