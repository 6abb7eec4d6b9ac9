"""The process's pool of threads, which runs handlers, callbacks and the ops of all-reduces."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable

from oxcart import _exit
from oxcart._cpus import cpu_count
from oxcart.moolib import _arguments, _log


class _Pool:
    """Starts threads as they are needed. Unlike concurrent.futures', they never delay an exit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._changed = threading.Condition()
        self._tasks: deque[Callable[[], object]] = deque()
        self._threads = self._idle = 0

    def submit(self, task: Callable[[], object]) -> None:
        with self._changed:
            self._tasks.append(task)
            self._start_threads()
            self._changed.notify()

    def resize(self, limit: int) -> None:
        with self._changed:
            self.limit = limit
            self._start_threads()
            self._changed.notify_all()

    def _start_threads(self) -> None:
        while self._idle < len(self._tasks) and self._threads < self.limit:
            _exit.start_thread("moolib-pool", self._work)
            self._threads += 1
            self._idle += 1

    def _work(self) -> None:
        while task := self._next():
            try:
                task()
            except BaseException:
                _log.error(f"a callback raised:\n{traceback.format_exc().rstrip()}")
            del task  # It may hold an Rpc open.
            with self._changed:
                self._idle += 1

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._threads > self.limit)
            self._idle -= 1
            if self._threads <= self.limit:
                return self._tasks.popleft()
            self._threads -= 1
            return None


_pool = _Pool(min(max(cpu_count() - 1, 1), 64))


def set_max_threads(count: int, /) -> None:
    """Caps how many handlers and callbacks run at once in this process."""
    _pool.resize(_arguments.integer("the number of threads", count, 1))


def submit(task: Callable[[], object]) -> None:
    _pool.submit(task)


def _start_afresh() -> None:
    global _pool
    _pool = _Pool(_pool.limit)


os.register_at_fork(after_in_child=_start_afresh)
