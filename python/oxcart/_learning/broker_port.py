"""Lets a job's ranks agree on a free port for their broker, which no other job is told.

The first rank to ask on the broker's host picks it. It tells the others there through a socket
named for the job, and rank 0 tells other hosts through a port. Each announcement names its job.
The named sockets are abstract, so they have the scope of a port and end with their process.
"""

import atexit
import errno
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from oxcart._errors import Timeout

# Below torch's usual ports, and the range from which Linux picks those of outgoing connections.
_PORTS = range(20_000, 29_000)
_CHOICES = 16  # For each job and purpose.
_WAIT = 600.0  # Seconds, for rank 0 to start.
_ANSWER_WITHIN = 1.0
_PAUSE = 0.1
_TRIES_FOR_EACH_CHOICE = 10

_held: list[socket.socket] = []


@atexit.register
def _release_all() -> None:
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_release_all)


class BrokerPort:
    """`job` is a text that no other running job has. `taken` is a port that it will need."""

    def __init__(self, job: str, taken: int | None = None) -> None:
        self._job, self._taken = job, taken
        self._name = hashlib.sha256(os.fsencode(job)).hexdigest()[:32]

    def settle(self, interface: str) -> int:
        """For a rank on the broker's host, which never waits for another to start."""

        def attempt(_: int) -> int | None:
            for name in f"{self._name}/0", self._name:
                if port := self._ask(socket.socket(socket.AF_UNIX), _address(name)):
                    return port
            return self._pick(interface)

        return self._repeat(attempt, "this host")

    def publish(self, port: int, interface: str | None) -> None:
        """For rank 0, since the rank that picked may end first. Other hosts ask at `interface`."""
        if listener := _hold(f"{self._name}/0"):
            self._announce(listener, port)
            if interface:
                _held.append(listener := self._claim("announcer", interface))
                self._announce(listener, port)

    def fetch(self, ip: str) -> int:
        """For a rank on another host. It waits for rank 0."""
        choices = self._choices("announcer")

        def attempt(tries: int) -> int | None:
            for choice in choices[: 1 + tries // _TRIES_FOR_EACH_CHOICE]:  # The first is usual.
                if port := self._ask(socket.socket(_family(ip)), (ip, choice)):
                    return port
            return None

        return self._repeat(attempt, ip)

    def _repeat(self, attempt: Callable[[int], int | None], where: str) -> int:
        deadline, tries = time.monotonic() + _WAIT, 0
        while not (port := attempt(tries)):
            if time.monotonic() > deadline:
                raise Timeout(
                    f"rank 0 of {self._job} has not named its broker's port at {where} in "
                    f"{_WAIT:g} s; it must call placement() too, unless OXCART_BROKER is set"
                )
            time.sleep(_PAUSE)
            tries += 1
        return port

    def _pick(self, interface: str) -> int | None:
        """None if another rank has been quicker."""
        if not (listener := _hold(self._name)):
            return None
        try:
            with self._claim("broker", interface) as probe:
                port: int = probe.getsockname()[1]
        except OSError:
            listener.close()
            raise
        self._announce(listener, port)
        return port

    def _choices(self, purpose: str) -> list[int]:
        """The same each time, so that a rank 0 that starts again is where the others expect it."""
        digest = hashlib.sha256(f"{self._name}/{purpose}".encode()).digest()
        numbers = (int.from_bytes(digest[2 * i : 2 * i + 2]) for i in range(_CHOICES))
        return [port for n in numbers if (port := _PORTS[n % len(_PORTS)]) != self._taken]

    def _claim(self, purpose: str, interface: str) -> socket.socket:
        """Binds a free port. A name keeps it from other jobs, even while nothing listens on it."""
        choices = self._choices(purpose)
        for port in choices:
            if bound := _bind(socket.socket(_family(interface)), (interface, port)):
                if _hold(f"port/{port}"):
                    return bound
                bound.close()
        raise OSError(errno.EADDRINUSE, f"all the ports for {self._job} are in use: {choices}")

    def _announce(self, listener: socket.socket, port: int) -> None:
        def serve() -> None:
            while True:
                try:
                    with listener.accept()[0] as asker:
                        asker.send(f"{self._name} {port}".encode(), socket.MSG_NOSIGNAL)
                except OSError:  # The asker has left, or descriptors have run out.
                    time.sleep(_PAUSE)

        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=serve, name="oxcart-placement", daemon=True).start()

    def _ask(self, asker: socket.socket, address: str | tuple[str, int]) -> int | None:
        with asker, suppress(OSError, ValueError):  # Nobody is there, or a stranger is.
            asker.settimeout(_ANSWER_WITHIN)
            asker.connect(address)
            name, port = asker.recv(64).decode().split()
            if name == self._name:
                return int(port)
        return None


def _address(name: str) -> str:
    return f"\0oxcart-placement/{name}"


def _hold(name: str) -> socket.socket | None:
    """Takes the name for as long as this process lives, unless it is taken."""
    if holder := _bind(socket.socket(socket.AF_UNIX), _address(name)):
        _held.append(holder)
    return holder


def _bind(new: socket.socket, address: str | tuple[str, int]) -> socket.socket | None:
    """None if the address is in use."""
    try:
        new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As a peer's listener does.
        new.bind(address)
    except OSError as error:
        new.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return new


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
