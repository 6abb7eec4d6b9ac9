"""The main function of a process that `spawn` has started."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from oxcart import _core
from oxcart._containers import register
from oxcart._errors import Error, RemoteError, describe_error
from oxcart._peer import Peer


class Order(NamedTuple):
    cls: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str | None
    peer_options: dict[str, Any]
    address: str
    registrations: list[bytes]  # Each is pickled, with the qualified name of its class.


_peer: Peer | None = None


def current_peer() -> Peer:
    """The peer of the actor that this process runs."""
    if _peer is None:
        raise Error("oxcart.current_peer() works only in a process that oxcart.spawn started")
    return _peer


def main(parent: int, channel_fd: int) -> None:
    _core.exit_with_parent(parent)
    os.set_inheritable(channel_fd, False)
    with Connection(channel_fd) as channel, suppress(EOFError, OSError):
        order = channel.recv_bytes()
        try:
            answer: object = _start(pickle.loads(order))
        except BaseException as error:
            answer = RemoteError(*describe_error(error))
        del order
        channel.send(answer)
        channel.recv_bytes()  # The parent asks it to end.


def _start(order: Order) -> tuple[str, str]:
    global _peer
    for registration in order.registrations:
        with suppress(ImportError, AttributeError):  # The actor may never need it.
            (cls, *functions), name = pickle.loads(registration)
            if cls.__qualname__ != name:  # A class that was pickled by value has lost it.
                cls.__qualname__ = name
            register(cls, *functions)
    _peer = Peer(order.name, **order.peer_options)
    actor = order.cls(*order.args, **order.kwargs)
    _peer._expose(actor, may_be_empty=True)  # Its constructor may have defined functions.
    return _peer.name, _peer.listen(order.address)
