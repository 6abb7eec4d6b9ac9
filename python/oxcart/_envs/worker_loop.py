"""What the workers of every kind of pool do: carry out commands one after another, and then close.

Until the first `CLOSE`, a command's note holds the name of a method, and its arguments.
"""

import pickle
from typing import NoReturn

import cloudpickle

from oxcart import _core
from oxcart._envs.closing import (
    CLOSE,
    LAST_COMMANDS,
    Interrupted,
    allow_interrupts,
    describe_failure,
    run_last_command,
)


class WorkerLoop:
    """A subclass has the methods that commands name. Each takes the index of the command's slot."""

    def __init__(self, channel: _core.EnvWorkerChannel) -> None:
        self._channel = channel

    def serve(self) -> NoReturn:
        channel = self._channel
        allow_interrupts()
        while True:
            try:
                index, note = self._next_command()
                if note == CLOSE:
                    break
                method, *arguments = pickle.loads(note)
                self._answer(getattr(self, method)(index, *arguments))
            except Interrupted:
                index, note = 0, b""
                break
            except BaseException as error:  # An env's `sys.exit` need not take the others along.
                channel.fail(pickle.dumps(describe_failure(error)))
        while True:
            if note == CLOSE:
                channel.answer(self._close_env(index))
            else:
                channel.answer(run_last_command(note) if note in LAST_COMMANDS else b"")
            index, note = channel.next()

    def _next_command(self) -> tuple[int, bytes]:
        return self._channel.next()

    def _close_env(self, index: int) -> bytes:
        """Closes one env of the slot, if it has any left, and returns what `close_env` does."""
        raise NotImplementedError

    def _answer(self, result: object) -> None:
        self._channel.answer(b"" if result is None else _pickle_answer(result))


def _pickle_answer(result: object) -> bytes:
    """By name where it can be. A class that came back by value would overwrite the parent's."""
    try:
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(result))
