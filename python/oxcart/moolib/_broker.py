"""moolib's Broker: membership that changes only when it is polled."""

import math
import secrets
import threading
import time
from dataclasses import dataclass

from oxcart import _checks
from oxcart.moolib import _log
from oxcart.moolib._calls import Call
from oxcart.moolib._endpoint import Endpoint
from oxcart.moolib._rpc import Rpc

REGISTRY = "Broker"  # Its key among an endpoint's services.

# Seconds.
_REVIEW_EVERY = 0.5
_BETWEEN_EPOCHS = 2.0
_GATHER_FOR = 1.0


def member_service(group: str) -> tuple[str, str]:
    return "Group", group


@dataclass
class _Member:
    silent_at: float = 0.0
    is_listed: bool = False  # In the epoch that was last published.


class _Roster:
    """One group. An epoch is announced, and then published to those who have answered."""

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self.members: dict[str, _Member] = {}  # In the order of first contact.
        self._endpoint, self._name = endpoint, name
        self._published = self._announced = 0
        self._announced_at = -math.inf
        self._answers: dict[str, Call] = {}  # Not empty while they are gathered.
        self._publications: list[Call] = []
        self._needs_epoch = False

    def hear(self, name: str, timeout: float, stale: int) -> int:
        member = self.members.setdefault(name, _Member())
        member.silent_at = time.monotonic() + timeout
        if name not in self._answers and (not member.is_listed or stale == self._published):
            self._needs_epoch = True
        return self._published if member.is_listed else 0

    def review(self, now: float) -> None:
        for name in [name for name, member in self.members.items() if now >= member.silent_at]:
            _log.info(f"group {self._name!r}: {name!r} has gone silent, and is evicted")
            self._needs_epoch |= self.members.pop(name).is_listed or name in self._answers
        self._needs_epoch |= any(call.error for call in self._publications)
        if self._needs_epoch and now - self._announced_at >= _BETWEEN_EPOCHS:
            self._announced, self._announced_at = 1 + secrets.randbelow(2**32 - 1), now
            self._answers = {name: self._ask(name, "announce") for name in self.members}
            self._needs_epoch, self._publications = False, []

    def publish_if_gathered(self, now: float) -> None:
        is_awaited = [not call.done() for call in self._answers.values()]
        if not is_awaited or (any(is_awaited) and now - self._announced_at < _GATHER_FOR):
            return
        sort_orders = {
            name: call.value
            for name, call in self._answers.items()
            if name in self.members and call.has_ended and call.error is None
        }
        listed = sorted(sort_orders, key=sort_orders.__getitem__)
        for name, member in self.members.items():
            member.is_listed = name in sort_orders
        self._published, self._answers = self._announced, {}
        self._publications = [self._ask(name, "publish", listed) for name in listed]
        _log.info(f"group {self._name!r}: epoch {self._published:#x} has {listed}")

    def _ask(self, member: str, method: str, *args: object) -> Call:
        service = member_service(self._name)
        return self._endpoint.ask(member, service, method, self._announced, *args)


class _Registry:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._rosters: dict[str, _Roster] = {}
        self._reviewed_at = -math.inf

    def heartbeat(self, group: str, member: str, timeout: float, stale: int) -> int:
        """`stale` is an epoch that the member wants replaced. Returns the one it is in, or 0."""
        with self._lock:
            if group not in self._rosters:
                self._rosters[group] = _Roster(self._endpoint, group)
            return self._rosters[group].hear(member, timeout, stale)

    def update(self) -> None:
        now = time.monotonic()
        with self._lock:
            for roster in self._rosters.values():
                roster.publish_if_gathered(now)
            if now - self._reviewed_at < _REVIEW_EVERY:
                return
            self._reviewed_at = now
            for group, roster in list(self._rosters.items()):
                roster.review(now)
                if not roster.members:
                    del self._rosters[group]


class Broker:
    """Tells the members of any number of groups about each other, for as long as it is updated.

    It makes an Rpc named "broker" unless it is given one, which then needs that name.
    """

    def __init__(self, rpc: Rpc | None = None) -> None:
        if rpc is None:
            rpc = Rpc()
            rpc.set_name("broker")
        self._rpc = _checks.instance("rpc", rpc, Rpc)
        endpoint = rpc._endpoint
        self._registry: _Registry = endpoint.services.setdefault(REGISTRY, _Registry(endpoint))

    def set_name(self, name: str) -> None:
        self._rpc.set_name(name)

    def listen(self, address: str) -> None:
        self._rpc.listen(address)

    def update(self) -> None:
        """Evicts silent members and begins epochs. Poll it several times a second."""
        self._registry.update()
