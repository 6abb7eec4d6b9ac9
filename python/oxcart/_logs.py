"""Brings the core's messages to the logger "oxcart", on one thread for the whole process."""

import logging
import os
import threading
import traceback

from oxcart import _core
from oxcart._locks import call_holding

logger = logging.getLogger("oxcart")
# Peers come and go all the time, so that is printed only by programs that set up logging.
_links = logger.getChild("links")
_links.addHandler(logging.NullHandler())

_WRITERS = {
    _core.LogLevel.INFO: _links.info,
    _core.LogLevel.WARNING: _links.warning,
    _core.LogLevel.ERROR: logger.error,
}
# Seconds. Whoever flushes may hold a lock that the relay's thread needs, such as a handler's.
_FLUSH_WITHIN = 1.0


class _Relay:
    def __init__(self) -> None:
        self.queue = _core.LogQueue()
        self.in_order = threading.RLock()
        self.starting = threading.Lock()
        self.thread: threading.Thread | None = None

    def serve(self) -> None:
        while True:
            self.queue.wait()
            with self.in_order:
                self.write()

    def write(self) -> None:
        for level, text in self.queue.take():
            try:
                _WRITERS[level]("%s", text.decode(errors="backslashreplace"))
            except Exception:  # A broken handler or filter costs only this message.
                traceback.print_exc()


_relay = _Relay()


def queue() -> _core.LogQueue:
    """Where a new peer is to put its messages."""
    with _relay.starting:
        if _relay.thread is None:
            thread = threading.Thread(target=_relay.serve, name="oxcart-log", daemon=True)
            thread.start()
            _relay.thread = thread
    return _relay.queue


def flush() -> None:
    """Logs the messages so far."""
    call_holding(_relay.in_order, _FLUSH_WITHIN, _relay.write)


def _start_afresh() -> None:
    global _relay
    _relay = _Relay()


os.register_at_fork(after_in_child=_start_afresh)
