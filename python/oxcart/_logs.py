"""Brings the core's messages to the logger "oxcart", on one thread for the whole process."""

import logging
import os
import threading

from oxcart import _core

logger = logging.getLogger("oxcart")
# Peers come and go all the time, so that is printed only by programs that set up logging.
_links = logger.getChild("links")
_links.addHandler(logging.NullHandler())

# By `rpc::LogLevel`.
_WRITERS = _links.info, _links.warning, logger.error


class _Relay:
    def __init__(self) -> None:
        self.book = _core.LogBook()
        self.lock = threading.RLock()  # Keeps the messages in order.
        self.thread: threading.Thread | None = None

    def serve(self) -> None:
        while True:
            self.book.wait()
            flush()


_relay = _Relay()


def book() -> _core.LogBook:
    """Where a new peer is to put its messages."""
    with _relay.lock:
        if _relay.thread is None:
            thread = threading.Thread(target=_relay.serve, name="oxcart-log", daemon=True)
            thread.start()
            _relay.thread = thread
    return _relay.book


def flush() -> None:
    """Logs the messages so far."""
    with _relay.lock:
        for level, text in _relay.book.take():
            _WRITERS[level]("%s", text.decode(errors="backslashreplace"))


def _start_afresh() -> None:
    global _relay
    _relay = _Relay()


os.register_at_fork(after_in_child=_start_afresh)
