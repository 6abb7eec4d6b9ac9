"""Runs async handlers."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from oxcart import _core
from oxcart._context import task_context
from oxcart._exit import start_thread


class EventLoop:
    """An asyncio loop on a thread of its own. It ends on `stop`, or when no handler needs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        stopped = asyncio.Event()
        self.thread = start_thread("oxcart-async", partial(_run_until, self._loop, stopped))
        self._finalizer = weakref.finalize(self, _set_from_outside, self._loop, stopped)
        self._finalizer.atexit = False

    def stop(self) -> None:
        """Cancels the handlers that are still running."""
        self._finalizer()

    def start(self, function: Callable[..., Any], run: _core.Run) -> None:
        """For a worker. Returns when the handler first awaits, or ends.

        Until then later calls stay in the core's queue, where they can be batched and cancelled.
        """
        yielded = threading.Event()
        self._loop.call_soon_threadsafe(self._add_task, function, run, yielded)
        while not yielded.wait(0.1) and self.thread.is_alive():
            pass

    def _add_task(
        self, function: Callable[..., Any], run: _core.Run, yielded: threading.Event
    ) -> None:
        task = self._loop.create_task(self._serve(function, run))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._loop.call_soon(yielded.set)  # Behind the task's first step.

    async def _serve(self, function: Callable[..., Any], run: _core.Run) -> None:
        task_context.set(run.context())
        if (arguments := run.start()) is None:
            return
        torch.set_grad_enabled(False)
        try:
            result = function(*arguments[0], **arguments[1])
            if asyncio.iscoroutine(result):
                result = await result
        except BaseException as error:
            run.fail(error)
        else:
            run.reply(result)


def _run_until(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopped.wait())


def _set_from_outside(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has ended already.
        loop.call_soon_threadsafe(event.set)
