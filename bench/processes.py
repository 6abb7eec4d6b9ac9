"""Servers and callers in forked processes. The parent must have no peer or thread pool yet."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

Call = Callable[[], object]


@contextmanager
def child(main: Callable[[Connection], None]) -> Iterator[tuple[Connection, int]]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=main, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        assert process.pid is not None
        yield ours, process.pid
    finally:
        process.kill()
        process.join()
        ours.close()


@contextmanager
def server(main: Callable[[Connection], None]) -> Iterator[tuple[str, int]]:
    """Gives the address and the process id."""
    with child(main) as (pipe, pid):
        yield pipe.recv(), pid


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle_share(server: int, seconds: float) -> float:
    """The share of a core that the server uses, with its links up and no calls."""
    before = _cpu_seconds(server)
    time.sleep(seconds)
    return (_cpu_seconds(server) - before) / seconds


def holdings(pid: int) -> tuple[int, int]:
    """Resident bytes and descriptors."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(f"/proc/{pid}/fd"))


class Crowd(ExitStack):
    """Processes that each make one blocking call after another, when told to.

    `prepare(index)` runs in each, and returns the calls that it can make, by name.
    """

    def __init__(self, size: int, prepare: Callable[[int], dict[str, Call]]) -> None:
        super().__init__()
        mains = (partial(_obey, partial(prepare, index)) for index in range(size))
        self._pipes = [self.enter_context(child(main))[0] for main in mains]
        for pipe in self._pipes:
            pipe.recv()

    def seconds_per_call(self, name: str, budget: float) -> float:
        """Of all the processes together. The first fifth of the time warms up."""
        now = time.monotonic() + 2e-4 * len(self._pipes)
        for pipe in self._pipes:
            pipe.send((name, now + budget / 5, now + budget))
        calls: int = sum(pipe.recv() for pipe in self._pipes)
        return 0.8 * budget / max(calls, 1)


def _obey(prepare: Callable[[], dict[str, Call]], parent: Connection) -> None:
    calls = prepare()
    parent.send("ready")
    while True:
        name, start, end = parent.recv()
        call, count = calls[name], 0
        while (now := time.monotonic()) < end:
            call()
            count += now >= start
        parent.send(count)
