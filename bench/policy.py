"""Sets the default batch policy against a sweep of fixed values of max_wait."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from statistics import median

import numpy as np
import torch
from torch import Tensor

import oxcart
from bench import functions
from bench.processes import Call, Crowd, server

WAITS = [0, 5e-5, 2e-4, 1e-3, 5e-3]
# What a batch costs beside the small model. The worker sleeps through it, as it does for a GPU.
FIXED_COSTS = {"cheap": 0, "costly": 2e-3}
NAMES = [f"{model} {wait}" for model in FIXED_COSTS for wait in (None, *WAITS)]
CALLS_A_SECOND = 2000
GAP_IN_BURSTS = 20e-6


def _infer(fixed_cost: float, rows: Tensor, sent: Tensor | None = None) -> Tensor:
    answers: Tensor = functions.model(rows)
    if fixed_cost:
        time.sleep(fixed_cost)
    return answers if sent is None else time.monotonic() - sent


def _serve(parent: Connection) -> None:
    with oxcart.Peer("server") as peer:
        for model, cost in FIXED_COSTS.items():
            for wait in (None, *WAITS):
                batch = oxcart.Batching(functions.MAX_BATCH, max_wait=wait)
                peer.define(f"{model} {wait}", partial(_infer, cost), batch=batch)
        parent.send(peer.listen())
        parent.poll(None)


def _connect(address: str) -> oxcart.Remote:
    peer = oxcart.Peer()
    peer.connect(address)
    peer.call("server", NAMES[0], torch.ones(functions.FEATURES))
    return peer.remote("server")


def _blocking_calls(address: str, index: int) -> dict[str, Call]:
    remote, row = _connect(address), torch.ones(functions.FEATURES)
    return {name: partial(remote[name], row) for name in NAMES}


def _p99(remote: oxcart.Remote, burst: int, budget: float, name: str, seed: int) -> float:
    """From sending to the handler's end, for bursts that start at random times."""
    times = random.Random(seed)
    submit, row = remote[name].submit, torch.ones(functions.FEATURES)
    sent = torch.zeros((), dtype=torch.float64)
    clock, futures = sent.numpy(), []
    for _ in range(max(int(budget * CALLS_A_SECOND / burst), 1)):
        time.sleep(times.expovariate(CALLS_A_SECOND / burst))
        for _ in range(burst):
            clock[()] = now = time.monotonic()
            futures.append(submit(row, sent))
            while burst > 1 and time.monotonic() < now + GAP_IN_BURSTS:
                pass
    return float(np.quantile([future.result().item() for future in futures], 0.99))


def _report(title: str, unit: str, measure: Callable[[str, int], float], pairs: int) -> None:
    """`measure(function, seed)` gives seconds. A first pass finds the best fixed value."""
    for model in FIXED_COSTS:
        default, seeds = f"{model} None", range(max(pairs // 6, 1))
        measure(default, 0)
        sweep = {w: median(measure(f"{model} {w}", seed) for seed in seeds) for w in WAITS}
        best = min(WAITS, key=sweep.__getitem__)
        turns = [(measure(default, s), measure(f"{model} {best}", s)) for s in range(pairs)]
        ours = median(ours for ours, _ in turns)
        figure = f"{1 / ours:,.0f} calls/s" if unit == "rate" else f"p99 {1e3 * ours:.2f} ms"
        print(
            f"  {title:14}{model:8}{figure:>18}{median(b / a for a, b in turns):7.2f} x the best"
            f" ({1e3 * best:g} ms)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.policy", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    pairs, budget, crowds = (
        (1, 0.01, [1, 8]) if parser.parse_args().quick else (20, 0.25, [1, 8, 64])
    )
    torch.set_num_threads(1)
    print("\nthe default wait, against the best fixed one: above 1 is better")
    with server(_serve) as (address, _):
        for size in crowds:
            with Crowd(size, partial(_blocking_calls, address)) as crowd:

                def blocking(name: str, seed: int) -> float:
                    return crowd.seconds_per_call(name, budget)

                _report(f"{size} blocking", "rate", blocking, pairs)
        remote = _connect(address)
        for title, burst in (("Poisson", 1), ("bursts of 16", 16)):
            _report(title, "p99", partial(_p99, remote, burst, budget), pairs)


if __name__ == "__main__":
    main()
