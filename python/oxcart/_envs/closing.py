"""Closes a pool's envs, each within a time of its own, and then ends the workers."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from oxcart import _core
from oxcart._errors import Error, describe_error
from oxcart._logs import logger
from oxcart._processes.finalization import finalize, join_threads
from oxcart._processes.fork_server import INTERRUPT
from oxcart._processes.process import Process

GRACE = 5.0  # Seconds for each env to close, and before that for the commands in flight.
CLOSE = b"close"  # The command to close one env, which `close_env` answers.
# The commands that follow a worker's last `CLOSE`, for `run_last_command`. Each has its own grace.
LAST_COMMANDS = {b"joining a worker's threads": join_threads, b"ending a worker": finalize}

_INTERRUPT_GRACE = 1.0  # Seconds from interrupting an env to killing its worker.
_INSPECT_EVERY = 0.005  # A worker's end does not wake the pool.


class Interrupted(BaseException):
    """Raised in an env that is out of time. Its worker then follows only commands to close."""


def allow_interrupts() -> None:
    def interrupt(*_: object) -> NoReturn:
        raise Interrupted("its pool is closing, and it is out of time")

    signal.signal(INTERRUPT, interrupt)


def close_env(name: str, env: Any) -> bytes:
    return _attempt(name, lambda: hasattr(env, "close") and env.close())


def run_last_command(command: bytes) -> bytes:
    return _attempt(command.decode(), LAST_COMMANDS[command])


def _attempt(name: str, work: Callable[[], object]) -> bytes:
    """Returns what went wrong, if anything did."""
    try:
        work()
    except BaseException as error:
        return f"{name} {describe_failure(error)}".encode(errors="backslashreplace")
    return b""


def describe_failure(error: BaseException) -> str:
    type_name, message, trace = describe_error(error)
    return f"raised {type_name}: {message}\n\nIn its worker:\n{trace.rstrip()}"


def raise_closed(owner: str, by_finalizer: bool) -> NoReturn:
    """A pool that is in use is finalized only at exit, when other threads are to end in silence."""
    if by_finalizer and threading.current_thread() is not threading.main_thread():
        raise SystemExit
    raise Error(f"the {owner} is closed")


def close_envs(
    owner: str,
    channel: _core.EnvChannel,
    workers: Mapping[int, Process],
    envs_in_slot: list[int],
    grace: float,
) -> None:
    """The workers are gone afterwards, even if Ctrl-C interrupts this."""
    try:
        closings = [
            _Closing(owner, channel, *each, envs_in_slot[each[0]], grace)
            for each in workers.items()
        ]
        while closings := [closing for closing in closings if closing.advance()]:
            channel.wait(1, _INSPECT_EVERY)
    finally:
        for worker in workers.values():
            worker.kill()


class _Closing:
    """Closes one worker. It sends one command at a time, after those that are in flight."""

    def __init__(
        self,
        owner: str,
        channel: _core.EnvChannel,
        index: int,
        worker: Process,
        envs_in_slot: int,
        grace: float,
    ) -> None:
        self._channel, self._index, self._worker, self._grace = channel, index, worker, grace
        self._prefix = "closing an EnvPool:" if owner == "EnvPool" else "closing a Rollout:"
        self._slots = range(*channel.envs_of(index))
        self._commands = deque((slot, CLOSE) for _ in range(envs_in_slot) for slot in self._slots)
        self._commands += ((self._slots[0], command) for command in LAST_COMMANDS)
        self._has_sent = self._has_interrupted = False
        self._deadline = time.monotonic() + grace

    def advance(self) -> bool:
        """Returns whether the worker has more to do."""
        channel = self._channel
        notes = channel.take(self._own(channel.failed() + channel.answered()))
        if self._has_sent:
            for note in notes.values():
                logger.warning("%s %s", self._prefix, note.decode(errors="replace"))
        if not self._own(channel.busy()):
            if not self._commands:
                return False
            slot, command = self._commands.popleft()
            channel.send([slot], [command])
            self._has_sent, self._has_interrupted = True, False
            self._deadline = time.monotonic() + self._grace
        if end := self._worker.poll():
            return self._give_up(end) if self._commands else self._release_slots()
        if time.monotonic() > self._deadline:
            if self._has_interrupted:
                return self._give_up(f"was stuck for over {self._grace:g} s, and is killed")
            self._worker.interrupt()
            self._has_interrupted, self._deadline = True, time.monotonic() + _INTERRUPT_GRACE
        return True

    def _give_up(self, reason: str) -> bool:
        logger.warning("%s its worker %d %s", self._prefix, self._index, reason)
        self._worker.kill()
        return self._release_slots()

    def _release_slots(self) -> bool:
        self._channel.reset_worker(self._index)
        self._channel.take(self._own(self._channel.failed() + self._channel.answered()))
        return False

    def _own(self, slots: list[int]) -> list[int]:
        return [slot for slot in slots if slot in self._slots]
