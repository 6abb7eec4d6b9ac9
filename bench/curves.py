"""How a call's time grows with its bytes, its leaves and the number of callers."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch
from matplotlib.figure import Figure

import oxcart
from bench import functions
from bench.contenders import Transport
from bench.processes import Call, Crowd, server
from bench.timing import typical_seconds

TRANSPORTS: dict[str, Transport] = {"shared memory": "auto", "TCP": "tcp"}
SIZES = [*(64 * 4**power for power in range(12)), 10**9]
LEAVES = [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000]
CALLERS = [2**power for power in range(9)]
BUDGET = 0.1


@dataclass
class Curves:
    across: str
    up: str
    points: list[int]
    series: dict[str, list[float]]

    def show(self) -> None:
        print(f"\n{self.up}, by {self.across}\n{'':15}", *(f"{name:>14}" for name in self.series))
        for point, *figures in zip(self.points, *self.series.values(), strict=True):
            print(f"{point:15,}", *(f"{figure:14,.1f}" for figure in figures), flush=True)


def _serve(parent: Connection) -> None:
    with oxcart.Peer("server") as peer:
        peer.define("take", lambda tree: None)
        peer.define("model", functions.model, batch=oxcart.Batching(functions.MAX_BATCH))
        parent.send(peer.listen())
        parent.poll(None)


def _connect(address: str, transport: Transport) -> oxcart.Peer:
    peer = oxcart.Peer(transport=transport)
    peer.connect(address)
    peer.call("server", "take", None)
    return peer


def _model_call(address: str, transport: Transport, index: int) -> dict[str, Call]:
    remote = _connect(address, transport).remote("server")
    return {"model": partial(remote.model, torch.ones(functions.FEATURES))}


def _by_callers(address: str, counts: list[int], budget: float) -> Curves:
    series: dict[str, list[float]] = {name: [] for name in TRANSPORTS}
    for name, transport in TRANSPORTS.items():
        for count in counts:
            with Crowd(count, partial(_model_call, address, transport)) as crowd:
                seconds = [crowd.seconds_per_call("model", 2 * budget) for _ in range(3)]
            series[name].append(1 / median(seconds))
    return Curves("blocking callers", "batched calls a second", counts, series)


def _round_trips(
    peers: dict[str, oxcart.Peer], points: list[int], make: Callable[[int], object], budget: float
) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {name: [] for name in peers}
    for tree in map(make, points):
        for name, peer in peers.items():
            call = partial(peer.call, "server", "take", tree)
            series[name].append(1e6 * typical_seconds(call, budget))
    return series


def _giving(peer: oxcart.Peer, size: int) -> float:
    """Microseconds to allocate, give and call. Filling the tensor is the program's own work."""
    samples = []
    for turn in range(200):
        start = time.perf_counter()
        tensor = peer.allocate("server", size, dtype=torch.uint8)
        if turn == 0:
            tensor.fill_(1)
        peer.call("server", "take", oxcart.give(tensor))
        samples.append(time.perf_counter() - start)
    return 1e6 * median(samples)


def _plot(all_curves: list[Curves], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for index, curves in enumerate(all_curves):
        axes = figure.add_subplot(1, len(all_curves), index + 1)
        for name, figures in curves.series.items():
            axes.loglog(curves.points, figures, ".-", label=name)
        axes.set(xlabel=curves.across, ylabel=curves.up)
        axes.grid(alpha=0.3)
    # The first panel has every series, and each keeps its colour in the others.
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.curves", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options = parser.parse_args()
    some, budget = (slice(2), 0.005) if options.quick else (slice(None), BUDGET)
    sizes, leaves = SIZES[some], LEAVES[some]
    torch.set_num_threads(1)
    with server(_serve) as (address, _):
        by_callers = _by_callers(address, CALLERS[some], budget)
        peers = {name: _connect(address, transport) for name, transport in TRANSPORTS.items()}
        by_size = _round_trips(peers, sizes, partial(torch.ones, dtype=torch.uint8), budget)
        by_size["given"] = [_giving(peers["shared memory"], size) for size in sizes]
        by_leaves = _round_trips(
            peers, leaves, lambda count: {f"k{i}": torch.ones(8) for i in range(count)}, budget
        )
    all_curves = [
        Curves("bytes", "microseconds a call", sizes, by_size),
        Curves("leaves", "microseconds a call", leaves, by_leaves),
        by_callers,
    ]
    for curves in all_curves:
        curves.show()
    if options.plot:
        _plot(all_curves, options.plot)


if __name__ == "__main__":
    main()
