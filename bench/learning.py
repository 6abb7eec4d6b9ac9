"""Measures the env pool and all-reduce beside others'."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

import gymnasium
import numpy as np
import torch
import torch.distributed as dist

import oxcart
from bench.timing import Measure, compare, microseconds, typical_seconds

LEAVES = 100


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.learning", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    rounds, size = (1, 250_000) if options.quick else (20, 25_000_000)
    compare_reductions(rounds, size)
    compare_pools(rounds)
    compare_group_sizes(rounds, (32, 4))


if __name__ == "__main__":
    main()
