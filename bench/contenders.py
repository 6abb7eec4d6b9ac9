"""The systems that are compared. Each has a server's main function and a client."""

import pickle
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from typing import Any, Literal, Protocol

import numpy as np
import torch
import zmq
from torch import Tensor

import oxcart
from bench import functions

Transport = Literal["auto", "tcp"]


class Client(Protocol):
    def leaf(self, tensor: Tensor) -> Any:
        """The form of array that this system moves fastest."""

    def call(self, name: str, /, *args: object) -> Any: ...

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        """Returns what waits for the result. Results are awaited in the order sent."""


def _start_counting(first: Tensor) -> tuple[Tensor, Tensor]:
    return first, first + functions.STREAM_ITEMS


def _count(state: tuple[Tensor, Tensor]) -> tuple[object, object, Tensor]:
    at, end = state
    following = at + 1
    return (following, end), oxcart.Each(at.tolist()), following == end


def serve_oxcart(parent: Connection, token: str | None = None) -> None:
    with oxcart.Peer("server", token=token) as peer:
        peer.define("nothing", functions.nothing)
        peer.define("act", functions.act)
        peer.define("touch_pages", functions.touch_pages)
        peer.define("model", functions.model, batch=oxcart.Batching(functions.MAX_BATCH))
        peer.define("generators", functions.count)
        stacking = oxcart.Batching(functions.MAX_BATCH, values="stack")
        peer.define("steps", oxcart.Steps(_start_counting, _count), batch=stacking)
        parent.send(peer.listen())
        parent.poll(None)


class OxcartClient:
    def __init__(self, address: str, transport: Transport, token: str | None = None) -> None:
        self._peer = oxcart.Peer(transport=transport, token=token)
        self._peer.connect(address)

    def leaf(self, tensor: Tensor) -> Tensor:
        return tensor

    def call(self, name: str, /, *args: object) -> Any:
        return self._peer.call("server", name, *args)

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        return self._peer.submit("server", name, *args).result

    def stream(self, name: str, /, *args: object) -> AsyncIterator[Any]:
        return self._peer.stream("server", name, *args)


# The baseline is what a team would write for itself: ZeroMQ, pickle with its buffers sent as they
# are, and a server that batches whatever has arrived.


def _to_frames(message: object) -> list[Any]:
    frames: list[Any] = [None]
    frames[0] = pickle.dumps(message, protocol=5, buffer_callback=frames.append)
    return frames


def _from_frames(frames: list[Any]) -> Any:
    head, *buffers = frames
    return pickle.loads(head, buffers=buffers)


def serve_zmq(parent: Connection, endpoint: str = "tcp://127.0.0.1:*") -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(endpoint)
    parent.send(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    callers, rows = [], []
    while True:
        caller, *frames = socket.recv_multipart(copy=False)
        name, *args = _from_frames(frames)
        if name == "model":
            callers.append(caller)
            rows += args
        else:
            answer = getattr(functions, name)(*args)
            socket.send_multipart([caller, *_to_frames(answer)], copy=False)
        if rows and (len(rows) == functions.MAX_BATCH or not socket.poll(0)):
            answers = functions.model(torch.from_numpy(np.stack(rows))).numpy()
            for caller, answer in zip(callers, answers, strict=True):
                socket.send_multipart([caller, *_to_frames(answer)], copy=False)
            callers, rows = [], []


class ZmqClient:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.connect(address)

    def leaf(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def call(self, name: str, /, *args: object) -> Any:
        return self.submit(name, *args)()

    def submit(self, name: str, /, *args: object) -> Callable[[], Any]:
        self._socket.send_multipart(_to_frames((name, *args)), copy=False)
        return self._receive

    def _receive(self) -> Any:
        return _from_frames(self._socket.recv_multipart(copy=False))
