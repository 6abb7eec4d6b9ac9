"""Measures the env pool and all-reduce beside others', or draws the curves of agents that learn."""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure

import oxcart
from bench.timing import Measure, compare, microseconds, typical_seconds
from oxcart._demo.progress import Progress
from oxcart._demo.train import train

LEAVES = 100
ROOT = Path(__file__).parents[1]
BREAKOUT = "--env MinAtar/Breakout-v1 --reward-scale 1 --entropy 0.01 --frames 5e6 --goal 7"
CHECKOUTS = {"today": ROOT, "8fc6d67": ROOT / "build/release"}  # `make compat` builds the second.


def compare_pools(rounds: int) -> None:
    actions = np.arange(32) % 2
    sync = gymnasium.make_vec("CartPole-v1", 32, vectorization_mode="sync")
    with oxcart.EnvPool("CartPole-v1", 32, num_workers=2) as pool:
        pools = {"oxcart": pool, "gym-sync": sync}
        for each in pools.values():
            each.reset(seed=0)
        steps = {n: partial(typical_seconds, partial(p.step, actions)) for n, p in pools.items()}
        compare("a step of 32 CartPoles", microseconds, dict(steps), rounds)


def reductions(rank: int, folder: str, size: int) -> dict[str, Callable[[], object]]:
    """The ways in which a member sums `size` floats with the other."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    peer = oxcart.Peer("member" if rank else "broker")
    if rank:
        peer.connect(f"unix://{folder}/broker")
    else:
        oxcart.Broker(peer)
        peer.listen(f"unix://{folder}/broker")
    flat = torch.ones(size)
    tree = [leaf.clone() for leaf in flat.chunk(LEAVES)]
    gloo = oxcart.Group(peer, "gloo", min_size=2, backend="gloo")
    ring = oxcart.Group(peer, "ring", min_size=2, backend="oxcart")
    return {
        "oxcart-gloo": lambda: gloo.all_reduce(tree).result(),
        "oxcart-links": lambda: ring.all_reduce(tree).result(),
        "torch, flat": lambda: dist.all_reduce(flat.clone()),
    }


def follow(leader: Connection, folder: str, size: int) -> None:
    ways = reductions(1, folder, size)
    while name := leader.recv():
        ways[name]()
    dist.destroy_process_group()


def compare_reductions(rounds: int, size: int) -> None:
    context = multiprocessing.get_context("fork")  # This process has no peer or thread pool yet.
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        follower = context.Process(target=follow, args=(theirs, folder, size), daemon=True)
        follower.start()
        ways = reductions(0, folder, size)

        def together(name: str) -> None:
            ours.send(name)
            ways[name]()

        compare(
            f"all-reduce of {4 * size / 1e6:g} MB in {LEAVES} leaves, between two members",
            microseconds,
            {name: partial(typical_seconds, partial(together, name)) for name in ways},
            rounds,
        )
        ours.send(None)
        follower.join()
        dist.destroy_process_group()


def compare_group_sizes(rounds: int, sizes: tuple[int, ...]) -> None:
    """All members are in this process, so a round's time is the sum of their work."""
    with ExitStack() as stack:
        broker = stack.enter_context(oxcart.Peer("hub"))
        oxcart.Broker(broker)
        address = broker.listen()

        def found(size: int) -> Measure:
            peers = [stack.enter_context(oxcart.Peer(transport="tcp")) for _ in range(size)]
            for peer in peers:
                peer.connect(address)
            groups = [oxcart.Group(peer, str(size), broker="hub", min_size=size) for peer in peers]
            return partial(
                typical_seconds, lambda: [f.result() for f in [g.all_reduce(1) for g in groups]]
            )

        compare(
            "agreeing on a number", microseconds, {f"{n} members": found(n) for n in sizes}, rounds
        )


def draw_cartpole(path: Path, seeds: list[int]) -> None:
    """Runs the first three programs of docs/rl.md as they stand there, and then the demo."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    page = (ROOT / "docs/rl.md").read_text()
    programs = re.findall(r"^## (.*)(?s:.*?)^```python\n((?s:.*?))^```", page, re.MULTILINE)
    launchers = (), (), ("-m", "torch.distributed.run", "--nproc-per-node=2")
    for (title, program), launcher in zip(programs[:3], launchers, strict=True):
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(program, file=file, flush=True)
            output = subprocess.check_output([sys.executable, *launcher, file.name], text=True)
        points = np.array(re.findall(r"version (\d+): return (\d+)", output), int)
        left.plot(*points.T, label=title)
    for seed in seeds:
        train(progress := Progress(120, keeps_going=False), seed, "127.0.0.1:0")
        right.plot(*(np.array(progress.curve) / [1000, 1]).T, label=f"oxcart demo --seed {seed}")
    left.set(xlabel="version", ylabel="mean return of 100 episodes", ylim=(0, 510))
    right.set(xlabel="thousands of steps")
    left.legend(), right.legend()
    figure.savefig(path, dpi=90)


def race_on_breakout(path: Path, seeds: list[int], seconds: float) -> None:
    """Times whole commands. The plot also shows the seeds that build/breakout has from before."""
    (results := ROOT / "build/breakout").mkdir(exist_ok=True)
    for seed in seeds:
        for name, checkout in CHECKOUTS.items():
            paths = f"{checkout / 'python'}:{os.environ.get('PYTHONPATH', '')}"
            with tempfile.TemporaryDirectory() as folder:
                flags = *BREAKOUT.split(), f"--seed={seed}", f"--seconds={seconds}"
                command = sys.executable, "-m", "examples.impala", *flags, f"--folder={folder}"
                start, variables = time.time(), os.environ | {"PYTHONPATH": paths}
                output = subprocess.check_output(command, cwd=checkout, env=variables, text=True)
                took, verdict = time.time() - start, output.splitlines()[-1]
                lines = Path(folder, "metrics-learner-0.jsonl").read_text().splitlines()
            print(f"seed {seed}  {name:8}{took:6.1f} s in all.  {verdict}", flush=True)
            points = [(row["time"] - start, row["return"]) for row in map(json.loads, lines)]
            (results / f"{name}-{seed}.json").write_text(json.dumps(points))

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for color, name in enumerate(CHECKOUTS):
        for index, file in enumerate(results.glob(f"{name}-*.json")):
            curve = np.array(json.loads(file.read_text()), float).T
            axes.plot(*curve, f"C{color}", linewidth=1, label=None if index else name)
    axes.set(xlabel="seconds", ylabel="mean return of 100 episodes", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.learning", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    parser.add_argument("--cartpole", type=Path, metavar="PNG", help="the manual's, and the demo")
    parser.add_argument(
        "--breakout", type=Path, metavar="PNG", help="IMPALA, today and as released"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of those curves")
    parser.add_argument("--seconds", type=float, default=600, help="when to give up on Breakout")
    options = parser.parse_args()
    if options.cartpole:
        draw_cartpole(options.cartpole, options.seeds)
    if options.breakout:
        race_on_breakout(options.breakout, options.seeds, options.seconds)
    if options.cartpole or options.breakout:
        return
    rounds, size = (1, 250_000) if options.quick else (20, 25_000_000)
    compare_reductions(rounds, size)
    compare_pools(rounds)
    compare_group_sizes(rounds, (32, 4))


if __name__ == "__main__":
    main()
