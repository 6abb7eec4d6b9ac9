"""`oxcart trace`."""

import time
from pathlib import Path

from oxcart._calls.trace import trace
from oxcart._cli.globs import matches
from oxcart._cli.probe import Probe


def record(address: str, patterns: list[str], seconds: float, output: Path, timeout: float) -> None:
    """Traces the peer at `address`, and those of its neighbours that `patterns` match."""
    with Probe("trace", address, timeout, "tcp") as probe:
        stats = probe.stats()
        names = [stats["name"]]
        for pattern in patterns:
            found = [name for name in stats["links"] if matches(name, pattern.strip())]
            if not found:
                raise ValueError(f"{stats['name']!r} has no link to a peer {pattern!r}")
            names += found
        if patterns:
            probe.listen()
        with trace(probe.peer, output, others=names):
            print(f"Recording for {seconds:g} s.", flush=True)
            deadline = time.monotonic() + seconds
            while (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, 0.2))  # So that a signal to another thread is soon acted on.
