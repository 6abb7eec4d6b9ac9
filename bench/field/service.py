"""Runs the workloads of calls on a system that has a server and clients."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from bench import workloads
from bench.contenders import Client
from bench.field import actors
from bench.field.heat import describe

C = TypeVar("C", bound=Client)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])


def _fork(serve: Callable[[Connection], None]) -> tuple[Any, int]:
    ours, theirs = multiprocessing.Pipe()

    def main() -> None:
        os.setpgid(0, 0)
        try:
            serve(theirs)
        except Exception as error:
            theirs.send(RuntimeError(f"in the server: {describe(error)}"))
            raise

    server = multiprocessing.get_context("fork").Process(target=main)
    server.start()
    theirs.close()
    address = ours.recv()
    if isinstance(address, Exception):
        raise address
    assert server.pid is not None
    return address, server.pid


def fork_server(serve: Callable[[Connection], None]) -> Any:
    """Returns what `serve` sends once it is ready. The server lasts as long as the heat."""
    return _fork(serve)[0]


@contextmanager
def passing_server(serve: Callable[[Connection], None]) -> Iterator[Any]:
    """For a server of one workload, which would slow the next by polling."""
    address, group = _fork(serve)
    try:
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


class Service(Generic[C]):
    """A Runner.

    connect: makes the one client of the workloads other than `actors`.
    connect_actor: makes the client of the actor with that index, if it differs.
    """

    def __init__(
        self, connect: Callable[[], C], connect_actor: Callable[[int], Client] | None = None
    ) -> None:
        self._connect = connect
        self._connect_actor = connect_actor or (lambda index: connect())

    @cached_property
    def client(self) -> C:
        return self._connect()

    def __call__(self, workload: str, budget: float) -> float:
        if workload == "actors":
            return actors.seconds_per_call(self._connect_actor, budget)
        return float(getattr(workloads, workload)(self.client, budget))
