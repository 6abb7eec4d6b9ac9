"""One thread that waits for the ends of any number of processes."""

import os
import selectors
import threading
from collections.abc import Callable

from oxcart._logs import logger
from oxcart._processes.process import Process

_lock = threading.Lock()
_selector: selectors.BaseSelector | None = None  # There is one while the thread runs.


def when_ended(process: Process, action: Callable[[], object]) -> None:
    """`action` runs on that thread, so it must not block."""
    global _selector
    sentinel = process.sentinel()
    with _lock:
        if _selector is None:
            selector = selectors.EpollSelector()  # It takes new files during a wait.
            threading.Thread(
                target=_watch, args=(selector,), name="oxcart-actors", daemon=True
            ).start()
            _selector = selector
        _selector.register(sentinel, selectors.EVENT_READ, (sentinel, action))


def _watch(selector: selectors.BaseSelector) -> None:
    global _selector
    while True:
        for key, _ in selector.select():
            sentinel, action = key.data
            with _lock, sentinel:
                selector.unregister(sentinel)
            try:
                action()
            except Exception:
                logger.exception("the end of a process could not be handled")
        with _lock:
            if not selector.get_map():
                selector.close()
                _selector = None
                return


def _forget() -> None:
    global _lock, _selector
    _lock, _selector = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)
