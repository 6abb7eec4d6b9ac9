"""An actor's process, as its parent sees it. `spawned` is the other end."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait

from oxcart._actors.spawned import THREAD_GRACE
from oxcart._errors import PeerLost, RemoteError
from oxcart._logs import logger
from oxcart._processes.launchers import Launcher

# An actor is killed after so many seconds.
_GRACE = THREAD_GRACE + 2.0  # For its method and its threads to end.
_CLEANUP_GRACE = 60.0  # For its finalizers and exit handlers, which may be saving its work.


class ActorProcess:
    """Its channel closes only when it is dropped, since one thread may end it as another reads."""

    def __init__(self, launcher: Launcher, name: str) -> None:
        self.address: str | None = None  # It has one once its constructor has returned.
        self._asked_at: float | None = None
        self._channel, theirs = Pipe()
        with theirs:
            # The setup follows on the channel, so that the process starts while it is pickled.
            self.child = launcher.start(theirs.fileno(), name.encode())

    def send_setup(self, setup: bytes) -> None:
        with suppress(OSError):
            self._channel.send_bytes(setup)

    def ask_to_end(self) -> float:
        """Returns when it was first asked. The graces count from then, so that they overlap."""
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            with suppress(OSError):
                self._channel.send_bytes(b"")
        return self._asked_at

    def end(self) -> None:
        """Ctrl-C cuts the grace short."""
        try:
            deadline = self.ask_to_end() + _GRACE
            # It sends a message when it begins its cleanup.
            if self.child.wait(max(0, deadline - time.monotonic())) or not self._channel.poll():
                return
            if not self.child.wait(max(0, deadline + _CLEANUP_GRACE - time.monotonic())):
                logger.warning("an actor is killed, since its exit took over %g s", _CLEANUP_GRACE)
        finally:
            self.child.kill()

    def _read_answer(self) -> None:
        answer = None
        with suppress(EOFError, OSError):
            # If the process has ended, a child of its own may hold the channel open.
            answer = self._channel.recv() if self._channel.poll() else None
        if answer is None:
            raise PeerLost(f"the actor's process {self.child.wait()} before it was ready")
        if isinstance(answer, RemoteError):
            self.end()
            raise answer
        self.child.pid, self.address = answer


def wait_until_ready(processes: Sequence[ActorProcess]) -> None:
    """Raises the first failure, since the other constructors may be waiting for that one."""
    with ExitStack() as stack:
        waiting: dict[object, ActorProcess] = {each._channel: each for each in processes}
        waiting |= {stack.enter_context(each.child.sentinel()): each for each in processes}
        while waiting:
            for process in {waiting[source] for source in wait(list(waiting))}:  # type: ignore[arg-type]
                process._read_answer()
            waiting = {source: each for source, each in waiting.items() if not each.address}
