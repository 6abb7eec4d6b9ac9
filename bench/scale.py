"""What idle links add to a call, and what a server spends on each call as its callers grow."""

import argparse
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

import oxcart
from bench.processes import Call, child, holdings, idle_share
from bench.timing import Measure, compare, microseconds

Transport = Literal["auto", "tcp"]

TRANSPORTS: dict[Transport, str] = {"auto": "shared memory", "tcp": "TCP"}
IDLE_PEERS_PER_PROCESS = 50
SHORT_TIMEOUT = 0.01
CROWDS = [(8, 8), (256, 8), (1000, 8), (256, 256)]


def _mean_seconds(call: Call, budget: float) -> float:
    """A median would hide the pauses that other links cause."""
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < budget:
        with suppress(TimeoutError):
            for _ in range(100):
                calls += 1
                call()
    return spent / calls


def _serve_nothing(transport: Transport, parent: Connection) -> None:
    peer = oxcart.Peer("server", transport=transport)
    peer.define("nothing", lambda: None)
    parent.send(peer.listen())
    parent.poll(None)


def _call_nothing(address: str, parent: Connection) -> None:
    peer = oxcart.Peer("caller")
    peer.connect(address)
    peer.call("server", "nothing")
    parent.send(peer.listen())
    while True:
        timeout, budget = parent.recv()
        parent.send(_mean_seconds(peer.remote("server", timeout=timeout).nothing, budget))


def _stay_idle(count: int, transport: Transport, hubs: dict[str, str], parent: Connection) -> None:
    peers = [oxcart.Peer(transport=transport) for _ in range(count)]
    for peer in peers:
        for address in hubs.values():
            peer.connect(address)
    while not all(peer.stats()["links"].keys() == hubs.keys() for peer in peers):
        time.sleep(0.05)
    parent.send("linked")
    parent.poll(None)


def _ask(caller: Connection, timeout: float, budget: float) -> float:
    caller.send((timeout, budget))
    seconds: float = caller.recv()
    return seconds


def _holdings(pid: int) -> list[int]:
    mappings = len(Path(f"/proc/{pid}/maps").read_text().splitlines())
    return [*holdings(pid), mappings]


def idle_links(transport: Transport, links: int, rounds: int, budget: float) -> None:
    with ExitStack() as stack:

        def start(main: Callable[[Connection], None]) -> tuple[Connection, int, str]:
            pipe, pid = stack.enter_context(child(main))
            return pipe, pid, pipe.recv()

        servers = [start(partial(_serve_nothing, transport)) for _ in range(3)]
        callers = [start(partial(_call_nothing, address)) for _, _, address in servers]
        (_, hub, hub_address), before = servers[0], _holdings(servers[0][1])
        hubs = {"server": hub_address, "caller": callers[1][2]}
        for first in range(0, links, IDLE_PEERS_PER_PROCESS):
            count = min(IDLE_PEERS_PER_PROCESS, links - first)
            start(partial(_stay_idle, count, transport, hubs))

        at_server, at_caller, alone = (pipe for pipe, _, _ in callers)
        cases: dict[str, Measure] = {
            "at the server": partial(_ask, at_server, 60),
            "at the caller": partial(_ask, at_caller, 60),
            "10 ms timeouts": partial(_ask, at_caller, SHORT_TIMEOUT),
            "none": partial(_ask, alone, 60),
        }
        title = f"an empty call beside {links:,} idle links, over {TRANSPORTS[transport]}"
        compare(title, microseconds, cases, rounds, budget)

        # At full length, this spans two heartbeats.
        share = idle_share(hub, 2 * rounds * budget) / links
        memory, descriptors, mappings = np.subtract(_holdings(hub), before) / links
        print(
            f"  each link takes {memory / 1024:.0f} KiB resident, {descriptors:.1f} descriptors, "
            f"{mappings:.1f} mappings and {share * 1e6:.1f} us of CPU a second"
        )


def _serve_model(transport: Transport, parent: Connection) -> None:
    # Only here, since a thousand forks of a process with torch take too much time and memory.
    import torch

    from bench import functions

    torch.set_num_threads(1)
    peer = oxcart.Peer("server", transport=transport)
    rows = 0

    def act(batch: np.ndarray) -> np.ndarray:
        nonlocal rows
        rows += len(batch)
        return np.asarray(functions.model(torch.from_numpy(batch)).numpy())

    peer.define("act", act, batch=oxcart.Batching(functions.MAX_BATCH))
    parent.send((peer.listen(), functions.FEATURES))
    while True:
        budget = parent.recv()
        time.sleep(0.4 * budget)  # Until all the callers have started.
        before = np.array([rows, time.process_time(), time.monotonic()])
        time.sleep(0.5 * budget)
        calls, cpu, wall = [rows, time.process_time(), time.monotonic()] - before
        parent.send((cpu / max(calls, 1), calls / wall))


def _call_model(address: str, features: int, callers: int, parent: Connection) -> None:
    """Each caller is a thread with a peer of its own, and makes one blocking call after another."""
    row = np.ones(features, np.float32)
    peers = [oxcart.Peer() for _ in range(callers)]
    for peer in peers:
        peer.connect(address)
        peer.call("server", "act", row)

    def call_until(end: float, peer: oxcart.Peer) -> None:
        act = peer.remote("server").act
        while time.monotonic() < end:
            act(row)

    with ThreadPoolExecutor(callers) as threads:
        while True:
            parent.send("ready")
            list(threads.map(partial(call_until, parent.recv()), peers))


def many_callers(
    transport: Transport, crowds: list[tuple[int, int]], rounds: int, budget: float
) -> None:
    """A crowd is so many callers in so many processes. Each has a server of its own."""
    with ExitStack() as stack:

        def start(callers: int, processes: int) -> tuple[Connection, list[Connection]]:
            server, _ = stack.enter_context(child(partial(_serve_model, transport)))
            address, features = server.recv()
            main = partial(_call_model, address, features, callers // processes)
            pipes = [stack.enter_context(child(main))[0] for _ in range(processes)]
            for pipe in pipes:
                pipe.recv()
            return server, pipes

        def turn(server: Connection, pipes: list[Connection]) -> tuple[float, float]:
            end = time.monotonic() + budget
            server.send(budget)
            for pipe in pipes:
                pipe.send(end)
            for pipe in pipes:
                pipe.recv()
            cpu, rate = server.recv()
            return cpu, rate

        groups = [start(*crowd) for crowd in crowds]
        turns = np.array([[turn(*group) for group in groups] for _ in range(rounds)])
    print(f"\nthe server's CPU time for each batched call, over {TRANSPORTS[transport]}")
    for (callers, processes), (cpu, rate) in zip(crowds, turns.transpose(1, 2, 0), strict=True):
        print(
            f"  {callers:5,} callers in {processes:5,} processes{microseconds(median(cpu)):>12}"
            f"{median(cpu / turns[:, 0, 0]):7.2f} x the first{median(rate):10,.0f} calls/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    quick = parser.parse_args().quick
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for transport in TRANSPORTS:
        if quick:
            idle_links(transport, links=10, rounds=1, budget=0.01)
            many_callers(transport, [(1, 1), (2, 1)], rounds=1, budget=0.05)
        else:
            idle_links(transport, links=1000, rounds=20, budget=0.1)
            many_callers(transport, CROWDS, rounds=5, budget=0.8)


if __name__ == "__main__":
    main()
