"""An Rpc's native peer. It never refers to the Rpc, whose last reference closes it."""

import hashlib
import itertools
import math
import os
import secrets
import string
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias
from urllib.parse import quote
from weakref import WeakValueDictionary

import oxcart
from oxcart import _core, _exit
from oxcart._calls.handlers import Definition
from oxcart.moolib._arguments import runtime_errors
from oxcart.moolib._listeners import Listeners, has_opted_out, native_address
from oxcart.moolib._packing import unpack
from oxcart.moolib._requests import RepeatGuard, Request, RpcDeferredReturn

# Takes each request on a thread that is the function's own, and so must not wait.
Receiver: TypeAlias = Callable[[Request], object]
Transport: TypeAlias = Literal["auto", "tcp"]

# moolib's calls never wait for flow control, and outlast a peer that is stopped for a while.
_LIMITS = oxcart.Limits(max_queued_bytes=1 << 44, max_total_queued_bytes=1 << 44, dead_after=60.0)
SERVICES = "moolib/services"  # No program's function has a slash in its native name.
_TEND_EVERY = 0.25  # Seconds.
_PLAIN_IN_NAMES = " " + "".join(sorted(set(string.punctuation) - set("%*?[/")))


@lru_cache(maxsize=4096)
def native_name(name: str, longest: int = 255) -> str:
    """moolib takes any name. Oxcart has globs, reserved prefixes and limits on the length."""
    quoted = quote(name, _PLAIN_IN_NAMES, errors="surrogatepass") or "%"
    if len(quoted) <= longest:
        return quoted
    digest = hashlib.sha256(quoted.encode()).hexdigest()[:32]
    return f"{quoted[: longest - len(digest) - 2]}%%{digest}"  # Quoting never gives %%.


class Endpoint:
    """The peer is made when it is first needed, since its name is set after construction."""

    def __init__(self) -> None:
        self.name = f"{secrets.token_hex(8)}-{secrets.token_hex(8)}"
        self.timeout = 120.0
        self.closed = threading.Event()
        self.caller_id, self.call_numbers = secrets.randbits(63), itertools.count()
        self.known_functions: set[tuple[str, str]] = set()
        self.pending: set[Any] = set()  # Futures and AllReduces, which time out when polled.
        # The broker, groups and accumulators, which other peers reach through `ask`.
        self.services: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._transport: Transport = "auto"
        self._receivers: dict[str, Receiver] = {SERVICES: self._serve}
        self._listening: list[str] = []
        self._dialling: list[str] = []
        self._repeats = RepeatGuard()
        self._lock = threading.RLock()
        self._started: tuple[oxcart.Peer, Listeners] | None = None
        self._broker: oxcart.Broker | None = None
        self._pid = os.getpid()

    def peer(self) -> oxcart.Peer:
        return self._start()[0]

    def broker(self) -> oxcart.Broker:
        """Makes the peer a broker, unless it is one already."""
        with self._lock:
            self._broker = self._broker or oxcart.Broker(self.peer())
            return self._broker

    def configure(self, name: str | None = None, transport: Transport | None = None) -> None:
        """A peer that has started is replaced, and its calls are sent again."""
        with self._lock:
            before = self.name, self._transport
            self.name = self.name if name is None else name
            self._transport = transport or self._transport
            if self._started and (self.name, self._transport) != before:
                self._stop()
                self._started = self._broker = None
                self._start()

    def listen(self, address: str) -> None:
        address = native_address(address, "0.0.0.0")
        with self._lock, runtime_errors():
            self._start()[1].listen(address)
            self._listening.append(address)

    def connect(self, address: str) -> None:
        address = native_address(address, "127.0.0.1")
        with self._lock, runtime_errors():
            self._dial(address)
            self._dialling.append(address)

    def define(self, name: str, receiver: Receiver) -> None:
        native = native_name(name)
        with self._lock, runtime_errors():
            if native in self._receivers:
                raise RuntimeError(f"the function {name!r} is already defined")
            if self._started:
                self._define(self._started[0], native, receiver)
            self._receivers[native] = receiver

    def undefine(self, name: str) -> None:
        native = native_name(name)
        with self._lock:
            if self._receivers.pop(native, None) and self._started:
                self._started[0].undefine(native)

    def close(self) -> None:
        """Cancels what has no answer yet."""
        if self.closed.is_set() or os.getpid() != self._pid:
            return
        self.closed.set()
        for operation in self.pending.copy():
            operation.cancel()
        self.pending.clear()
        self._stop()
        self._receivers.clear()

    def _start(self) -> tuple[oxcart.Peer, Listeners]:
        with self._lock:
            if self._started is None:
                with runtime_errors():
                    self._started = self._open()
                    for address in self._listening:
                        self._started[1].listen(address)
                    for address in self._dialling:
                        self._dial(address)
            return self._started

    def _open(self) -> tuple[oxcart.Peer, Listeners]:
        insecure = has_opted_out()
        peer = oxcart.Peer(
            native_name(self.name),
            timeout=math.inf,
            transport=self._transport,
            insecure=insecure,
            allow_pickle=True,
            limits=_LIMITS,
        )
        try:
            for native, receiver in self._receivers.items():
                self._define(peer, native, receiver)
        except BaseException:
            peer.close()
            raise
        if self not in _exit.open_peers:
            _exit.open_peers.add(self)
            _exit.start_thread("moolib-rpc", self._tend)
        return peer, Listeners(peer, insecure)

    def _stop(self) -> None:
        if self._started:
            peer, listeners = self._started
            peer.close()
            listeners.close()

    def _dial(self, address: str) -> None:
        peer, listeners = self._start()
        listeners.become_reachable(address)
        peer.connect(address)

    def _define(self, peer: oxcart.Peer, native: str, receiver: Receiver) -> None:
        # With a `loop_thread`, the function is given the run, to answer when it likes.
        accept = partial(self._accept, receiver)
        peer._serve([Definition(native, accept, is_async=True, loop_thread=0)], 1)

    def _accept(self, receiver: Receiver, run: _core.HandlerRun) -> None:
        if (arguments := run.start()) is None:
            return
        reply = RpcDeferredReturn(run, lambda: self.timeout)
        try:
            stamp, packed = arguments[0]
            self._repeats.check(stamp)
            receiver(Request(reply, *unpack(packed)))
        except Exception as error:
            reply.fail(error)

    def _serve(self, request: Request) -> None:
        service, method, *args = request.args
        if (found := self.services.get(service)) is None:
            raise LookupError(f"the Rpc {self.name!r} has no {service}")
        request.reply(getattr(found, method)(*args))

    def _tend(self) -> None:
        while not self.closed.wait(_TEND_EVERY):
            for operation in self.pending.copy():
                operation.done()
            with self._lock:
                if self._started:
                    self._started[1].take_over_free_ports()
