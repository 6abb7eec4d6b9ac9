"""Replay beside cpprb, TorchRL's buffer, Reverb and NumPy's indexing, where those are installed."""

import argparse
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

import oxcart
from bench.field import environments, roster
from bench.processes import server
from bench.replay_rows import ALPHA, DRAWS, PRIORITIES, Rows, make_rows
from bench.timing import Measure, compare, typical_seconds

Work = Callable[[], object]


def _filled(workload: str, count: int) -> oxcart.Replay:
    replay = oxcart.Replay(count, alpha=ALPHA if workload == "priorities" else 0)
    rows = make_rows(workload, min(count, 100_000))
    while len(replay) < count:
        replay.add(rows)
    return replay


def _serve(workload: str, count: int, parent: Connection) -> None:
    with oxcart.Peer("server") as peer:
        peer.expose(_filled(workload, count))
        parent.send(peer.listen())
        parent.poll(None)


def _oxcart(workload: str, replay: Any) -> Work:
    draws = DRAWS[workload]
    assert all(len(leaf) == draws for leaf in replay.sample(draws).data.values())
    if workload == "frames":
        return lambda: replay.sample(draws)
    assert replay.update(replay.sample(draws).ids, PRIORITIES) == draws
    return lambda: replay.update(replay.sample(draws).ids, PRIORITIES)


def _cpprb(workload: str, rows: Rows) -> Work:
    import cpprb

    draws, count = DRAWS[workload], len(rows["obs"])
    columns = {name: {"shape": leaf.shape[1:], "dtype": leaf.dtype} for name, leaf in rows.items()}
    if workload == "frames":
        uniform = cpprb.ReplayBuffer(count, columns)
        uniform.add(**rows)
        return lambda: uniform.sample(draws)
    buffer = cpprb.PrioritizedReplayBuffer(count, columns, alpha=ALPHA)
    buffer.add(**rows)
    return lambda: buffer.update_priorities(buffer.sample(draws)["indexes"], PRIORITIES)


def _interpreters(reverb: str | None) -> dict[str, str | None]:
    """Those of the rivals that cannot share this one, or None for one that is not installed."""
    has_torchrl = roster.SYSTEMS["torchrl"].version() is not None
    return {
        "reverb": reverb,
        "torchrl": str(environments.python("torchrl")) if has_torchrl else None,
    }


def _apart(stack: ExitStack, rival: str, python: str, workload: str, count: int) -> Measure:
    command = [python, "-m", f"bench.replay_{rival}", workload, str(count)]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(child)

    def measure(budget: float) -> float:
        assert child.stdin and child.stdout
        print(budget, file=child.stdin, flush=True)
        return float(child.stdout.readline())

    measure(0)  # It has filled its table before anything is timed.
    return measure


def _systems(stack: ExitStack, workload: str, count: int, reverb: str | None) -> dict[str, Measure]:
    address, _ = stack.enter_context(server(partial(_serve, workload, count)))
    works = {"oxcart": _oxcart(workload, _filled(workload, count))}
    for name, options in {"oxcart-remote": {}, "oxcart-tcp": {"transport": "tcp"}}.items():
        peer = stack.enter_context(oxcart.Peer(**options))  # type: ignore[arg-type]
        peer.connect(address)
        works[name] = _oxcart(workload, peer.remote("server"))
    rows, rng = make_rows(workload, count), np.random.default_rng(0)
    if find_spec("cpprb"):
        works["cpprb"] = _cpprb(workload, rows)
    if workload == "frames":
        works["numpy"] = lambda: rows["obs"][rng.integers(count, size=DRAWS[workload])]
    apart = {
        name: _apart(stack, name, python, workload, count)
        for name, python in _interpreters(reverb).items()
        if python
    }
    return apart | {name: partial(typical_seconds, work) for name, work in works.items()}


def _beside(work: Work, other: Work) -> str:
    """The times of `work`, for as long as `other` runs on another thread."""
    with ThreadPoolExecutor(1) as pool:
        running, ends = pool.submit(other), [time.perf_counter()]
        while len(ends) < 2 or not running.done():
            work()
            ends.append(time.perf_counter())
        running.result()
    times = np.percentile(np.diff(ends), [50, 99, 100])
    return "".join(f"{1e3 * each:9.2f} ms" for each in times) + f"   in {ends[-1] - ends[0]:.1f} s"


def _write(path: Path, mebibytes: int) -> None:
    """What a save costs the machine, with no replay in it."""
    chunk = bytes(1 << 20)
    with path.open("wb") as file:
        for _ in range(mebibytes):
            hashlib.sha256(chunk)
            file.write(chunk)
        os.fsync(file.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.replay", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    parser.add_argument("--reverb", metavar="PYTHON", help="an interpreter that has dm-reverb")
    options = parser.parse_args()
    counts = {"priorities": 1_000_000, "frames": 20_000}
    if options.quick:
        counts = {"priorities": 1000, "frames": 20}
    report = partial(
        compare, rounds=1 if options.quick else 20, budget=0 if options.quick else 0.05
    )
    torch.set_num_threads(1)
    rivals = {"cpprb": find_spec("cpprb"), **_interpreters(options.reverb)}
    if absent := [name for name, found in rivals.items() if not found]:
        print(f"Not installed, and so left out: {', '.join(absent)}. See docs/replay.md.")

    def rate(workload: str) -> Callable[[float], str]:
        return lambda seconds: f"{DRAWS[workload] / seconds:,.0f} rows/s"

    for workload, count in counts.items():
        title = f"{workload}: {DRAWS[workload]} of {count:,} rows at a time"
        with ExitStack() as stack:
            report(title, rate(workload), _systems(stack, workload, count, options.reverb))

    sizes = [counts["priorities"] * tenths // 10 for tenths in (100, 10, 1)]
    replays = [_filled("priorities", size) for size in sizes]
    works = [_oxcart("priorities", replay) for replay in replays]
    by_size: dict[str, Measure] = {
        f"{size:,}": partial(typical_seconds, work) for size, work in zip(sizes, works, strict=True)
    }
    report("priorities: by capacity", rate("priorities"), by_size)

    print(f"\npriorities beside a save of {sizes[0]:,} rows: median, p99, longest")
    with tempfile.TemporaryDirectory() as folder:
        saved, plain = Path(folder, "saved"), Path(folder, "plain")
        print(f"  {'save':14}{_beside(works[0], partial(replays[0].save, saved))}")
        write = partial(_write, plain, saved.stat().st_size >> 20)
        print(f"  {'a plain write':14}{_beside(works[0], write)}")


if __name__ == "__main__":
    main()
