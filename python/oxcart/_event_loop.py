"""Runs async handlers."""

import asyncio
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from oxcart import _core, _exit
from oxcart._context import task_context

_SWEEP_EVERY = 0.1  # Seconds between looks for handlers whose callers have given up.


class EventLoop:
    """An asyncio loop on a thread of its own. It ends on `stop`, or when no handler needs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._awaiting: dict[asyncio.Task[Any], _core.Run] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._stopped = stopped = asyncio.Event()
        self.thread = _exit.start_thread("oxcart-async", partial(_run_until, self._loop, stopped))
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
        if self._stopped.is_set():  # Its tasks may have been cancelled already.
            yielded.set()
            return
        task = self._loop.create_task(_with_own_torch_modes(partial(self._serve, function, run)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._loop.call_soon(yielded.set)  # Behind the task's first step.

    async def _serve(self, function: Callable[..., Any], run: _core.Run) -> None:
        task_context.set(run.context())
        if (arguments := run.start()) is None:
            return
        try:
            result = function(*arguments[0], **arguments[1])
            if asyncio.iscoroutine(result):
                result = await self._while_wanted(result, run)
        except BaseException as error:
            run.fail(error)
        else:
            run.reply(result)

    async def _while_wanted(self, work: Coroutine[Any, Any, Any], run: _core.Run) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._awaiting[task] = run
        self._sweep = self._sweep or self._loop.call_later(_SWEEP_EVERY, self._cancel_unwanted)
        try:
            return await work
        finally:
            self._awaiting.pop(task, None)

    def _cancel_unwanted(self) -> None:
        """Or a handler that waits for ever would hold its call's memory and credit for ever."""
        for task in [task for task, run in self._awaiting.items() if not run.wanted()]:
            del self._awaiting[task]
            task.cancel()
        self._sweep = None
        if self._awaiting:
            self._sweep = self._loop.call_later(_SWEEP_EVERY, self._cancel_unwanted)


async def _with_own_torch_modes(begin: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """A `with torch.enable_grad()` around an `await` then holds for this handler alone."""
    modes, work = _core.TorchModes(), begin()

    @types.coroutine
    def steps() -> Generator[Any, Any, None]:
        step: Callable[[Any], Any] = work.send
        argument: object = None
        while True:
            try:
                awaited = modes.run(step, argument)
            except StopIteration:
                return
            try:
                step, argument = work.send, (yield awaited)
            except BaseException as error:
                step, argument = work.throw, error

    await steps()


def _run_until(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    torch.set_grad_enabled(False)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while not stopped.is_set():
            # A task that a handler has started may raise these, which asyncio lets through.
            with suppress(SystemExit, KeyboardInterrupt):
                runner.run(stopped.wait())


def _set_from_outside(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has ended already.
        loop.call_soon_threadsafe(event.set)
