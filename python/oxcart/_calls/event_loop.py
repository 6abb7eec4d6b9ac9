"""Runs async handlers."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from oxcart import _core, _exit
from oxcart._calls.coroutine_modes import WithOwnModes
from oxcart._calls.handler_modes import start_handler
from oxcart._calls.running import task_context

_SWEEP_EVERY = 0.1  # Seconds between looks for handlers whose callers have given up.


class EventLoop:
    """An asyncio loop on a thread of its own. It ends on `stop`, or when no handler needs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_task_with_own_modes)
        self._context = contextvars.Context()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._awaiting: dict[asyncio.Task[Any], _core.HandlerRun] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._stopped = asyncio.Event()
        self.thread = self._take_thread()
        self._finalizer = weakref.finalize(self, _set_from_outside, self._loop, self._stopped)
        self._finalizer.atexit = False

    def stop(self) -> None:
        """Cancels the handlers that are still running."""
        self._finalizer()

    def start(
        self, function: Callable[..., Any], is_async: bool, stream: object, run: _core.HandlerRun
    ) -> None:
        """For a worker. Returns when the handler first awaits, or ends.

        Until then later calls stay in the core's queue, where they can be batched and cancelled.
        """
        yielded = threading.Event()
        serve = partial(self._serve, function, is_async, stream, run)
        self._loop.call_soon_threadsafe(self._add_task, serve, is_async, yielded)
        while not yielded.wait(0.1) and not self._loop.is_closed():
            pass

    def _take_thread(self) -> threading.Thread:
        return _exit.start_thread("oxcart-async", partial(_run_until, self._loop, self._stopped))

    def _add_task(self, serve: Callable[[], Any], is_async: bool, yielded: threading.Event) -> None:
        if self._stopped.is_set():  # Its tasks may have been cancelled already.
            yielded.set()
            return
        work = serve()
        if is_async:
            task = self._loop.create_task(work, context=self._context.copy())
        else:  # The variables and modes that a plain method sets last, as on a worker.
            task = asyncio.Task(work, context=self._context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._loop.call_soon(yielded.set)  # Behind the task's first step.

    async def _serve(
        self, function: Callable[..., Any], is_async: bool, stream: object, run: _core.HandlerRun
    ) -> None:
        task_context.set(run.context())
        if (arguments := run.start()) is None:  # An argument may be what imports torch.
            return
        try:
            start_handler(stream)
            result = function(*arguments[0], **arguments[1])
            if asyncio.iscoroutine(result):
                work = result if is_async else self._loop.create_task(result)
                result = await self._while_wanted(work, run)
        except BaseException as error:
            run.fail(error)
        else:
            run.reply(result)

    async def _while_wanted(self, work: Awaitable[Any], run: _core.HandlerRun) -> Any:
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


class MainLoop(EventLoop):
    """The current loop of the thread that makes it. It runs only when that thread runs it."""

    is_needed = False  # By what `construct` has made.

    def construct(self, make: Callable[[], object], inside: bool) -> object:
        """Calls `make`, in the running loop if `inside`. Handlers see the variables it sets."""

        async def awaited(made: object) -> object:
            made = make() if inside else made
            return await made if asyncio.iscoroutine(made) else made

        made = None if inside else make()
        self._context = contextvars.copy_context()
        if inside or asyncio.iscoroutine(made):
            self.is_needed = True
            task = asyncio.Task(awaited(made), loop=self._loop, context=self._context)
            return self._loop.run_until_complete(task)
        # An object whose tasks have started runs the loop itself, and cannot if it is running.
        self.is_needed = any(map(_has_yet_to_start, asyncio.all_tasks(self._loop)))
        return made

    def run(self) -> None:
        """Until `stop`, or until a signal handler or a task raises what would end a program."""
        asyncio.set_event_loop(self._loop)  # `asyncio.run` in a constructor has unset it.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())

    def _take_thread(self) -> threading.Thread:
        asyncio.set_event_loop(self._loop)
        return threading.current_thread()


def _task_with_own_modes(
    loop: asyncio.AbstractEventLoop, work: Any, **options: Any
) -> asyncio.Task[Any]:
    wrapped = WithOwnModes(work) if asyncio.iscoroutine(work) else work  # Task refuses the rest.
    return asyncio.Task(wrapped, loop=loop, **options)


def _has_yet_to_start(task: asyncio.Task[Any]) -> bool:
    work: Any = task.get_coro()
    return hasattr(work, "cr_frame") and inspect.getcoroutinestate(work) == inspect.CORO_CREATED


def _run_until(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    start_handler()  # For the callbacks that handlers schedule.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while not stopped.is_set():
            # A task that a handler has started may raise these, which asyncio lets through.
            with suppress(SystemExit, KeyboardInterrupt):
                runner.run(stopped.wait())


def _set_from_outside(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has ended already.
        loop.call_soon_threadsafe(event.set)
