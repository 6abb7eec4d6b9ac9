"""Sets spinning against sleeping at once, where CPU time is short."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch

import oxcart
from bench import functions
from bench.processes import Call, Crowd, server

QUOTA_PERIOD_US = 10_000  # Short, so that a turn spans many.
WORK = {"empty calls": 0, "30 us handler": 30e-6, "300 us handler": 300e-6}
CASES = [*WORK, "batched model"]


def _work(seconds: float) -> None:
    end = time.thread_time() + seconds if seconds else 0
    while end and time.thread_time() < end:
        pass


def _serve(parent: Connection) -> None:
    addresses = []
    for spin in (True, False):
        peer = oxcart.Peer("server", spin=spin)
        for name, seconds in WORK.items():
            peer.define(name, partial(_work, seconds))
        peer.define("batched model", functions.model, batch=oxcart.Batching(functions.MAX_BATCH))
        addresses.append(peer.listen())
    parent.send(" ".join(addresses))
    parent.poll(None)


def _calls(servers: list[str], index: int) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    for spin, address in zip((True, False), servers[index % len(servers)].split(), strict=True):
        peer = oxcart.Peer(spin=spin)
        peer.connect(address)
        peer.call("server", "empty calls")
        for name in CASES:
            args = () if name in WORK else (torch.ones(functions.FEATURES),)
            calls[f"{name} {spin}"] = partial(peer.remote("server")[name], *args)
    return calls


@contextmanager
def _cpu_quota(cores: float) -> Iterator[None]:
    """Puts this process, and so its children, in a control group below its own."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {kinds: path for _, kinds, path in lines if not kinds or "cpu" in kinds.split(",")}
    kinds, quota = max(groups), int(cores * QUOTA_PERIOD_US)
    home = Path("/sys/fs/cgroup", kinds, groups[kinds].lstrip("/"))
    group = home / f"oxcart-bench-{os.getpid()}"
    version_1 = {"cpu.cfs_period_us": QUOTA_PERIOD_US, "cpu.cfs_quota_us": quota}
    settings = version_1 if kinds else {"cpu.max": f"{quota} {QUOTA_PERIOD_US}"}
    with ExitStack() as undo:
        group.mkdir()
        undo.callback(group.rmdir)
        for name, value in (*settings.items(), ("cgroup.procs", os.getpid())):
            (group / name).write_text(str(value))
        undo.callback((home / "cgroup.procs").write_text, str(os.getpid()))
        yield


def _report(title: str, servers: int, callers: int, pairs: int, budget: float) -> None:
    print(f"\nspinning against not: {title}")
    with ExitStack() as stack:
        addresses = [stack.enter_context(server(_serve))[0] for _ in range(servers)]
        crowd = stack.enter_context(Crowd(callers, partial(_calls, addresses)))
        for name in CASES:
            turns = [
                [crowd.seconds_per_call(f"{name} {spin}", budget) for spin in (True, False)]
                for _ in range(pairs)
            ]
            rate, ratio = median(1 / on for on, _ in turns), median(off / on for on, off in turns)
            print(f"  {name:16}{rate:10,.0f} calls/s{ratio:7.2f} x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.spinning", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs, with no quota")
    quick = parser.parse_args().quick
    report = partial(_report, pairs=1 if quick else 20, budget=0.01 if quick else 0.15)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    report("4 servers and 4 callers on two cores", 4, 4)
    report("1 server and 7 callers on two cores", 1, 7)
    with ExitStack() as stack:
        try:
            if quick:
                return
            stack.enter_context(_cpu_quota(0.5))
        except OSError as error:
            print(f"\nno CPU quota could be set: {error}")
            return
        report("1 server and 1 caller in a quota of half a core", 1, 1)
        report("1 server and 7 callers in that quota", 1, 7)


if __name__ == "__main__":
    main()
