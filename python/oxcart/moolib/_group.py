"""moolib's Group: a native one, whose changes its program sees only when it polls."""

import math
import secrets
import threading
import time
import weakref

import torch
from torch import Tensor

import oxcart
from oxcart import _checks
from oxcart.moolib import _arguments, _log
from oxcart.moolib._all_reduce import AllReduce, Epoch, Op
from oxcart.moolib._broker import LEASES, UPGRADE, native_group_name
from oxcart.moolib._endpoint import Endpoint, native_name
from oxcart.moolib._futures import Future, ask
from oxcart.moolib._rpc import Rpc

# Seconds.
_LONGEST_BEAT = 4.0
_BEAT_WHILE_JOINING = 0.25
_GRACE = 1.0  # On top of the timeout, for a broker that is silent.


class _Membership:
    """Keeps an Rpc in the native group while it has a lease, which each heartbeat renews.

    In each native epoch the members first exchange their sort orders. Then it becomes `epoch`.
    """

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self.name, self.broker, self.sort_order, self.timeout = name, "broker", 0, 10.0
        self.epoch = self._newest = Epoch(endpoint)
        # Those that may be in flight. A Ctrl-C would be lost in a WeakValueDictionary's callbacks.
        self.reductions: dict[str, weakref.ref[AllReduce]] = {}
        self._endpoint, self._lock = endpoint, threading.RLock()
        self._native: oxcart.Group | None = None
        self._leave_native: weakref.finalize[[], _Membership] | None = None
        self._lease: tuple[int, oxcart.Peer] | None = None  # Since when, and on which peer.
        self._introduction: AllReduce | None = None
        self._beat: Future | None = None
        self._beaten_at = self._heard_at = -math.inf
        self._has_warned = False

    def configure(self, timeout: float, broker: str) -> None:
        with self._lock:
            if broker != self.broker:
                self._beat = None
            self.timeout, self.broker, self._beaten_at = timeout, broker, -math.inf

    def add_reduction(self, name: str, reduction: AllReduce) -> None:
        with self._lock:
            pending = self._endpoint.pending
            in_flight = {each: held for each, held in self.reductions.items() if held() in pending}
            self.reductions = in_flight | {name: weakref.ref(reduction)}

    def update(self) -> bool:
        with self._lock:
            before, now = self.epoch, time.monotonic()
            if self._beat and self._beat.done():
                self._read_answer(self._beat, now)
            if self._lease and now - self._heard_at > self.timeout + _GRACE:
                self._leave("is left, since the broker is silent")
            period = min(self.timeout / 2, _LONGEST_BEAT if self._lease else _BEAT_WHILE_JOINING)
            if not self._beat and now - self._beaten_at >= period:
                news = self.name, self._endpoint.name, self.timeout
                self._beat = ask(self._endpoint, self.broker, LEASES, "renew", *news)
                self._beaten_at = now
            if self._lease:
                self._follow(*self._lease)
            return self.epoch is not before

    def _read_answer(self, beat: Future, now: float) -> None:
        self._beat = None
        if (error := beat.exception()) is None:
            self._heard_at, lease = now, (beat.result(), self._endpoint.peer())
            if lease != self._lease:
                self._leave("has gone on without this member")
                self._lease = lease
        elif "no attribute 'renew'" in error and not self._has_warned:
            self._has_warned = True
            _log.error(f"the broker of {self.name!r} runs Oxcart's first release. {UPGRADE}")

    def _follow(self, since: int, peer: oxcart.Peer) -> None:
        if not self._native or self._newest.needs_replacing:
            self._native = self._join_anew(peer)
        if (number := self._native.epoch) != self._newest.number:
            members = tuple(self._native.members)
            self._set_newest(Epoch(self._endpoint, self._native, number, members))
            entry = self.sort_order, since, self._endpoint.name, 1 + secrets.randbelow(2**32 - 1)
            self._introduction = AllReduce(self._newest, ("members",), [entry], list.__add__)
        if self._introduction and self._introduction.done():
            introduction, self._introduction = self._introduction, None
            if error := introduction.exception():
                _log.error(f"the group {self.name!r} asks for a new epoch: {error}")
                self._newest.needs_replacing = True
                return
            _, _, names, ids = zip(*sorted(introduction.result()), strict=True)
            self._newest.members, self._newest.id = names, ids[0]
            self._enter(self._newest, f"has the members {list(names)}")

    def _join_anew(self, peer: oxcart.Peer) -> oxcart.Group:
        """A member that joins again is a new one to the broker, which therefore starts an epoch."""
        self._drop_native()
        name, broker = native_group_name(self.name), native_name(self.broker)
        native = oxcart.Group(peer, name, broker=broker, backend="oxcart")
        self._leave_native = weakref.finalize(self, native.leave)
        return native

    def _drop_native(self) -> None:
        if self._leave_native:
            self._leave_native()
        self._native = None
        self._set_newest(Epoch(self._endpoint))

    def _set_newest(self, newest: Epoch) -> None:
        """An epoch that the program has never seen is over at once."""
        self._newest.is_over |= self._newest is not self.epoch
        self._newest, self._introduction = newest, None

    def _leave(self, news: str) -> None:
        self._drop_native()
        self._lease = None
        if self.epoch.members:
            self._enter(Epoch(self._endpoint), news)

    def _enter(self, epoch: Epoch, news: str) -> None:
        _log.info(f"{self._endpoint.name}: group {self.name!r} {news}")
        self.epoch.is_over, self.epoch = True, epoch
        for held in self.reductions.values():
            if reduction := held():
                reduction.done()  # It fails, which wakes those who wait.


class Group:
    """Makes `rpc` a member of the group `name`, for as long as `update` is polled."""

    def __init__(self, rpc: Rpc, name: str) -> None:
        self._rpc = _checks.instance("rpc", rpc, Rpc)
        self._membership: _Membership = rpc._endpoint.services.setdefault(
            ("Group", _arguments.text("name", name)), _Membership(rpc._endpoint, name)
        )

    def update(self) -> bool:
        """Sends the heartbeat, and adopts a new epoch. True if the epoch has changed."""
        return self._membership.update()

    def members(self) -> list[str]:
        """By sort order, and then by first contact. Empty while this peer is not a member."""
        return list(self._membership.epoch.members)

    def active(self) -> bool:
        return bool(self._membership.epoch.members)

    def sync_id(self) -> int:
        """The epoch's id, or 0."""
        return self._membership.epoch.id

    def name(self) -> str:
        return self._membership.name

    def set_timeout(self, seconds: float, /) -> None:
        """How long this member may go without an update. It is 10 s at first."""
        timeout = _arguments.seconds("the timeout", seconds)
        self._membership.configure(timeout, self._membership.broker)

    def set_sort_order(self, order: int, /) -> None:
        """Counts from the next epoch."""
        self._membership.sort_order = _arguments.integer("the sort order", order)

    def set_broker_name(self, name: str, /) -> None:
        self._membership.configure(self._membership.timeout, _arguments.text("name", name))

    def all_reduce(
        self, name: str, data: object, /, op: Op | None = None, *, num_trees: int = 1
    ) -> AllReduce:
        """Combines every member's `data` with `op(a, b)`, or sums their tensors.

        `op` must be commutative and associative, and may change `a`. `num_trees` is ignored.
        """
        epoch, reductions = self._membership.epoch, self._membership.reductions
        if op is not None:
            _checks.function("op", op)
        elif not isinstance(data, Tensor):
            raise RuntimeError(f"all_reduce needs an op for a {type(data).__name__}")
        elif data.dtype == torch.bool or data.layout != torch.strided:
            op = torch.add  # The native sum would count bools, and takes no sparse tensor.
        if self._rpc.get_name() not in epoch.members:
            raise RuntimeError(f"cannot all_reduce: this peer is not a member of {self.name()!r}")
        held = reductions.get(_arguments.text("name", name))
        if held and (last := held()) and not last.done():
            raise RuntimeError(f"an all_reduce named {name!r} is in flight already")
        reduction = AllReduce(epoch, name, data, op)
        self._membership.add_reduction(name, reduction)
        return reduction
