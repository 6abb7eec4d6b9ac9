"""Tells event loops and callbacks that a future, a stream or a batcher is ready.

The core posts a ticket to a mailbox, so that the threads that read links never need the GIL.
"""

import asyncio
import itertools
import selectors
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from oxcart import _core
from oxcart._exit import start_thread
from oxcart._logs import logger


class _Inbox:
    """Actions that wait for their tickets. They run on the thread that calls `deliver`."""

    def __init__(self) -> None:
        self.mailbox = _core.Mailbox()
        self.actions: dict[int, Callable[[], object]] = {}
        self._tickets = itertools.count(1)

    def expect(self, action: Callable[[], object]) -> int:
        ticket = next(self._tickets)
        self.actions[ticket] = action
        return ticket

    def deliver(self) -> None:
        for ticket in self.mailbox.take():
            if action := self.actions.pop(ticket, None):
                action()


# A loop's reader holds its inbox. Waits that were never cancelled hold their loop through it, so
# a strong reference here would keep both for good.
_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[_Inbox]] = WeakKeyDictionary()


def _loop_inbox() -> _Inbox:
    loop = asyncio.get_running_loop()
    if loop in _inboxes and (inbox := _inboxes[loop]()):
        return inbox
    inbox = _Inbox()
    loop.add_reader(inbox.mailbox.fileno(), inbox.deliver)
    _inboxes[loop] = ref(inbox)
    return inbox


async def ready(source: _core.Future | _core.Stream) -> None:
    inbox, event = _loop_inbox(), asyncio.Event()
    ticket = inbox.expect(event.set)
    try:
        source._notify(inbox.mailbox, ticket)
        await event.wait()
    finally:
        inbox.actions.pop(ticket, None)


async def batch_ready(batcher: _core.Batcher) -> None:
    inbox, event = _loop_inbox(), asyncio.Event()
    ticket = inbox.expect(event.set)
    callback = batcher._notify(inbox.mailbox, ticket)
    try:
        await event.wait()
    finally:
        inbox.actions.pop(ticket, None)
        batcher._forget(callback)


async def result_of(future: _core.Future) -> Any:
    """As with asyncio's own futures, cancelling the task that waits cancels the call."""
    if not future.done():
        try:
            await ready(future)
        except asyncio.CancelledError:
            future.cancel()
            raise
    return future.result()


async def next_item(stream: _core.Stream) -> Any:
    """A wait that is cancelled takes no item, and leaves the stream open."""
    while (items := stream._try_next()) is None:
        try:
            await ready(stream)
        except asyncio.CancelledError:
            stream._stop_waiting()
            raise
    if not items:
        raise StopAsyncIteration
    return items[0]


class CallbackThread:
    """Runs one peer's done-callbacks in order. It starts with the first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inbox: _Inbox | None = None  # There is one while the thread runs.
        self._stopping = False

    def add(self, future: _core.Future, callback: Callable[[_core.Future], object]) -> None:
        if future.done():
            _run_callback(callback, future, Exception)
            return
        with self._lock:
            if self._inbox is None:
                inbox = _Inbox()
                start_thread("oxcart-callbacks", lambda: self._serve(inbox))
                self._inbox = inbox
            ticket = self._inbox.expect(lambda: _run_callback(callback, future, BaseException))
            future._notify(self._inbox.mailbox, ticket)

    def stop(self) -> None:
        """The thread ends once every callback has run."""
        self._stopping = True
        if inbox := self._inbox:
            inbox.mailbox.post(0)

    def _serve(self, inbox: _Inbox) -> None:
        with selectors.PollSelector() as selector:
            selector.register(inbox.mailbox, selectors.EVENT_READ)
            while True:
                selector.select()
                inbox.deliver()
                with self._lock:
                    if self._stopping and not inbox.actions:
                        self._inbox = None
                        return


def _run_callback(
    callback: Callable[[_core.Future], object], future: _core.Future, caught: type[BaseException]
) -> None:
    try:
        callback(future)
    except caught as error:
        if not isinstance(error, SystemExit):  # As in any thread, that one is silent.
            logger.exception("a callback of %r raised", future)
