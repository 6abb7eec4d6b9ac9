"""moolib's Broker: the native one, which also evicts the members that have stopped polling."""

import math
import threading
import time
from typing import NamedTuple

from oxcart import _checks
from oxcart.moolib import _log
from oxcart.moolib._endpoint import Endpoint, native_name
from oxcart.moolib._rpc import Rpc

LEASES = "Broker"  # Its key among an endpoint's services.
UPGRADE = "A group cannot mix that release with later ones: upgrade its broker and all its members"

_EVICT_EVERY = 0.5  # Seconds.


def native_group_name(name: str) -> str:
    return native_name(name, longest=200)


class _Lease(NamedTuple):
    since: int  # The time of first contact, which orders members and tells their leases apart.
    until: float


class _Leases:
    """A member stays in the native group for as long as it renews its lease."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._groups: dict[str, dict[str, _Lease]] = {}
        self._outdated: set[str] = set()
        self._evicted_at = -math.inf

    def renew(self, group: str, member: str, timeout: float) -> int:
        with self._lock:
            self._endpoint.broker()
            leases = self._groups.setdefault(group, {})
            since = leases[member].since if member in leases else time.time_ns()
            leases[member] = _Lease(since, time.monotonic() + timeout)
            return since

    def heartbeat(self, group: str, member: str, *_: object) -> None:
        """What members of the first release call. They ignore the error, so it is logged here."""
        line = f"{member!r} cannot join {group!r}, since it runs Oxcart's first release. {UPGRADE}"
        if line not in self._outdated:
            self._outdated.add(line)
            _log.error(line)
        raise RuntimeError(line)

    def update(self) -> None:
        with self._lock:
            broker, now = self._endpoint.broker(), time.monotonic()
            if now - self._evicted_at < _EVICT_EVERY:
                return
            self._evicted_at = now
            for group, leases in list(self._groups.items()):
                for member in [member for member, lease in leases.items() if now >= lease.until]:
                    _log.info(f"group {group!r}: {member!r} has gone silent, and is evicted")
                    del leases[member]
                broker._core.keep_only(native_group_name(group), set(map(native_name, leases)))
                if not leases:
                    del self._groups[group]


class Broker:
    """Tells the members of any number of groups about each other.

    It makes an Rpc named "broker" unless it is given one, which then needs that name.
    """

    def __init__(self, rpc: Rpc | None = None) -> None:
        if rpc is None:
            rpc = Rpc()
            rpc.set_name("broker")
        self._rpc = _checks.instance("rpc", rpc, Rpc)
        self._leases: _Leases = rpc._endpoint.services.setdefault(LEASES, _Leases(rpc._endpoint))

    def set_name(self, name: str) -> None:
        self._rpc.set_name(name)

    def listen(self, address: str) -> None:
        self._rpc.listen(address)

    def update(self) -> None:
        """Evicts silent members. Poll it several times a second."""
        self._leases.update()
