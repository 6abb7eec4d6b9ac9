"""The `restart` workload: from `kill -9` of an actor to the first answer of its successor."""

import os
import signal
import time
from collections.abc import Callable
from statistics import median

_KILLS = 5


def make_class() -> type:
    class Trivial:  # It is pickled by value, so a new process has nothing of ours to import.
        def pid(self) -> int:
            return os.getpid()

    return Trivial


def seconds_per_restart(ask_for_pid: Callable[[], int]) -> float:
    pid, times = ask_for_pid(), []
    for _ in range(_KILLS):
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        while (answer := ask_for_pid()) == pid:  # It may answer once more before it dies.
            pass
        times.append(time.perf_counter() - start)
        pid = answer
    return median(times)
