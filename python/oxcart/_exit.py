"""Makes exiting without `close` clean.

Once the interpreter shuts down, it ends any thread that asks for the GIL, and a thread that is
inside torch then aborts the process. So peers are closed first, and their threads brought to rest.
"""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

_AT_REST = 0.1  # Seconds without any use of the CPU.
_LONGEST_WAIT = 10.0  # Seconds, for a handler that is inside one long operation.
_WINDING_DOWN_NS = 50_000_000  # Of CPU time.
_WINDING_DOWN_SECONDS = 1.0


class Closable(Protocol):
    def close(self) -> None: ...


open_peers: WeakSet[Closable] = WeakSet()
_cpu_clocks: dict[int, int] = {}  # By thread.


def enlist_thread() -> None:
    """For each of our threads that runs a user's code."""
    for ended in _cpu_clocks.keys() - _cpu_times().keys():
        _cpu_clocks.pop(ended, None)
    _cpu_clocks[threading.get_ident()] = time.pthread_getcpuclockid(threading.get_ident())


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        enlist_thread()
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def _cpu_times() -> dict[int, int]:
    """Of the enlisted threads that are alive."""
    times = {}
    for thread, clock in _cpu_clocks.copy().items():
        with suppress(OSError):
            times[thread] = time.clock_gettime_ns(clock)
    return times


@atexit.register
def _shut_down() -> None:
    for peer in list(open_peers):
        peer.close()
    times = _cpu_times()
    uninterrupted = dict(times)
    start = last_active = time.monotonic()
    while times and time.monotonic() < min(last_active + _AT_REST, start + _LONGEST_WAIT):
        time.sleep(0.005)
        before, times = times, _cpu_times()
        if times != before:
            last_active = time.monotonic()
        # Threads that are merely winding down end by themselves, and are left to do so in order.
        for thread in uninterrupted.keys() & times.keys():
            is_busy = times[thread] - uninterrupted[thread] > _WINDING_DOWN_NS
            if is_busy or last_active - start > _WINDING_DOWN_SECONDS:
                del uninterrupted[thread]
                _raise_exit_in(thread)


def _raise_exit_in(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


os.register_at_fork(after_in_child=open_peers.clear)
os.register_at_fork(after_in_child=_cpu_clocks.clear)
