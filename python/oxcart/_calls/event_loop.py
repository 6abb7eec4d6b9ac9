"""Runs async handlers."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeAlias

from oxcart import _core, _exit
from oxcart._calls.coroutine_modes import WithOwnModes
from oxcart._calls.handler_modes import start_handler
from oxcart._calls.running import task_context

_SWEEP_EVERY = 0.1  # Seconds between looks for handlers whose callers have given up.

# The handlers that await. One that has been cancelled has no run here.
_Awaiting: TypeAlias = dict[asyncio.Task[Any], _core.HandlerRun | None]


class EventLoop:
    """An asyncio loop on a thread of its own. It ends on `stop`, or when no handler needs it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_task_with_own_modes)
        self._context = contextvars.Context()
        self._awaiting: _Awaiting = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._stopped = asyncio.Event()
        self.queue = _core.RunQueue()
        self._loop.add_reader(self.queue.fileno(), _deliver, self._loop, self.queue)
        self.thread = self._take_thread()
        self._finalizer = weakref.finalize(self, _stop, self._loop, self._stopped, self.queue)
        self._finalizer.atexit = False

    def stop(self) -> None:
        """Cancels the handlers that are still running."""
        self._finalizer()

    def start(
        self, function: Callable[..., Any], overlaps: bool, stream: object, run: _core.HandlerRun
    ) -> None:
        """The queue calls it, on the loop. `overlaps` is false for a plain method."""
        work = self._serve(function, overlaps, stream, run)
        if overlaps:
            asyncio.Task(WithOwnModes(work, False), loop=self._loop, context=self._context.copy())
        else:  # The variables and modes that a plain method sets last, as on a worker.
            asyncio.Task(work, loop=self._loop, context=self._context)

    def call_and_wait(self, function: Callable[..., object], *arguments: object) -> None:
        """For a worker. It calls `function` on the loop, or here if the loop has ended."""
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

        def call() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(call, context=self._context)
        while not self._loop.is_closed() and not concurrent.futures.wait([outcome], 0.1).done:
            pass
        if not outcome.done():
            call()
        outcome.result()

    def _take_thread(self) -> threading.Thread:
        return _exit.start_thread(
            "oxcart-async",
            partial(_run_until, self._loop, self._stopped, self._awaiting, self.queue),
        )

    async def _serve(
        self, function: Callable[..., Any], overlaps: bool, stream: object, run: _core.HandlerRun
    ) -> None:
        task_context.set(run.context())
        task = asyncio.current_task(self._loop)
        assert task is not None
        had_torch = start_handler(stream)  # A state is gathered on this stream.
        if (arguments := run.start()) is None:
            return
        self._awaiting[task] = run
        self._sweep = self._sweep or self._loop.call_later(_SWEEP_EVERY, self._cancel_unwanted)
        try:
            if not had_torch:  # An argument may have imported it.
                start_handler(stream)
            result = function(*arguments[0], **arguments[1])
            if isinstance(result, Coroutine):
                result = await (result if overlaps else self._loop.create_task(result))
            if run.streams(result):
                return await self._stream(result, run)
        except BaseException as error:
            run.fail(error)
        else:
            run.reply(result)
        finally:
            del self._awaiting[task]

    async def _stream(self, items: Any, run: _core.HandlerRun) -> None:
        async with aclosing(items if inspect.isasyncgen(items) else _as_async(items)) as source:
            async for item in source:
                if (has_room := run.send_item(item)) is None:
                    return
                del item  # Or it would be kept for as long as the reader lags.
                if has_room:
                    await asyncio.sleep(0)
                else:
                    resumed = asyncio.Event()
                    run.suspend(self.queue, resumed.set)
                    await resumed.wait()
                if not run.wanted():
                    self._awaiting[asyncio.current_task()] = None  # type: ignore[index]
                    raise asyncio.CancelledError
        run.end_stream()

    def _cancel_unwanted(self) -> None:
        """Or a handler that waits for ever would hold its call's memory and credit for ever."""
        for task, run in self._awaiting.items():
            if run and not run.wanted():
                self._awaiting[task] = None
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
            runner.run(_until_stopped(self._stopped, self._awaiting))

    def _take_thread(self) -> threading.Thread:
        asyncio.set_event_loop(self._loop)
        return threading.current_thread()


def _deliver(loop: asyncio.AbstractEventLoop, queue: _core.RunQueue) -> None:
    loop.call_soon(queue.note_started, queue.deliver())  # Behind the first steps of the new tasks.


async def _as_async(items: Iterable[Any]) -> AsyncGenerator[Any, None]:
    try:
        for item in items:
            held = [item]  # A name would keep the item for as long as the reader lags.
            del item
            yield held.pop()
    finally:
        if isinstance(items, Generator):
            items.close()


def _task_with_own_modes(
    loop: asyncio.AbstractEventLoop, work: Any, **options: Any
) -> asyncio.Task[Any]:
    wrapped = WithOwnModes(work) if asyncio.iscoroutine(work) else work  # Task refuses the rest.
    return asyncio.Task(wrapped, loop=loop, **options)


def _has_yet_to_start(task: asyncio.Task[Any]) -> bool:
    work: Any = task.get_coro()
    return hasattr(work, "cr_frame") and inspect.getcoroutinestate(work) == inspect.CORO_CREATED


async def _until_stopped(stopped: asyncio.Event, awaiting: _Awaiting) -> None:
    """A runner cancels all tasks as it ends, which would cut short those that are cleaning up."""
    await stopped.wait()
    if cleaning := {task for task, run in awaiting.items() if run is None}:
        others = asyncio.all_tasks() - cleaning - {asyncio.current_task()}
        awaiting.update(dict.fromkeys(awaiting))
        for task in others:
            task.cancel()
        await asyncio.wait(cleaning | others)


def _run_until(
    loop: asyncio.AbstractEventLoop,
    stopped: asyncio.Event,
    awaiting: _Awaiting,
    queue: _core.RunQueue,
) -> None:
    start_handler()  # For the callbacks that handlers schedule.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while not stopped.is_set():
            # A task that a handler has started may raise these, which asyncio lets through.
            with suppress(SystemExit, KeyboardInterrupt):
                runner.run(_until_stopped(stopped, awaiting))
    queue.note_loop_ended()


def _stop(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event, queue: _core.RunQueue) -> None:
    queue.close()
    with suppress(RuntimeError):  # The loop has ended already.
        loop.call_soon_threadsafe(stopped.set)
