"""A member's side of a group: heartbeats, and the epochs that the broker sends."""

import math
import threading
import time

from oxcart.moolib import _log
from oxcart.moolib._broker import REGISTRY
from oxcart.moolib._calls import Call
from oxcart.moolib._endpoint import Endpoint
from oxcart.moolib._reductions import INACTIVE, Epoch, Reductions

# Seconds.
_LONGEST_BEAT = 4.0
_BEAT_WHILE_JOINING = 0.25
_GRACE = 1.0  # On top of the timeout, for a broker that is silent.


class Membership:
    """The broker calls `announce` and `publish` at any time. `epoch` changes only in `update`."""

    def __init__(self, endpoint: Endpoint, group: str) -> None:
        self.endpoint, self.group = endpoint, group
        self.broker = "broker"
        self.sort_order = 0
        self.epoch = INACTIVE
        self.reductions = Reductions(endpoint, group)
        self._timeout = 10.0
        self._lock = threading.RLock()
        self._announced = 0
        self._offered: Epoch | None = None
        self._stale = 0  # The epoch that the broker is asked to replace.
        self._beat: tuple[Call, int] | None = None  # In flight, with the epoch that it left in.
        self._beaten_at = self._heard_at = -math.inf

    def set_timeout(self, seconds: float) -> None:
        self._timeout, self._beaten_at = seconds, -math.inf

    def set_broker(self, name: str) -> None:
        with self._lock:
            self.broker, self._beat, self._beaten_at = name, None, -math.inf

    def announce(self, epoch_id: int) -> int:
        with self._lock:
            self._announced = epoch_id
            self.reductions.expect(epoch_id)
        return self.sort_order

    def publish(self, epoch_id: int, members: list[str]) -> None:
        with self._lock:
            if epoch_id == self._announced:
                self._offered = Epoch(epoch_id, tuple(members))

    def ask_to_replace(self, epoch_id: int) -> None:
        with self._lock:
            if epoch_id != self._stale:
                self._stale, self._beaten_at = epoch_id, -math.inf

    def update(self) -> bool:
        """True if the epoch has changed."""
        with self._lock:
            before, now = self.epoch, time.monotonic()
            if offered := self._offered:
                self._offered, self._heard_at = None, now
                self._enter(offered, f"has the members {list(offered.members)}")
            self._read_answer(now)
            if self.epoch.id and now - self._heard_at > self._timeout + _GRACE:
                self.ask_to_replace(self.epoch.id)
                self._enter(INACTIVE, "is left, since the broker is silent")
            if self.reductions.fail_stalled():
                self.ask_to_replace(self.epoch.id)
            self._send_beat(now)
            return self.epoch != before

    def _enter(self, epoch: Epoch, news: str) -> None:
        _log.info(f"{self.endpoint.name}: group {self.group!r} {news}")
        self.epoch = epoch
        self.reductions.enter(epoch)

    def _read_answer(self, now: float) -> None:
        if self._beat is None or not self._beat[0].done():
            return
        (call, sent_in), self._beat = self._beat, None
        if not call.has_ended or call.error is not None:
            return
        self._heard_at, listed_in = now, call.value
        is_next = listed_in != 0 and listed_in == self._announced
        if sent_in != self.epoch.id or listed_in == self.epoch.id or is_next:
            return
        if listed_in:
            self.ask_to_replace(listed_in)
        if self.epoch.id:
            self._enter(INACTIVE, "has gone on without this member")

    def _send_beat(self, now: float) -> None:
        is_settled = self.epoch.id and self.epoch.id == self._announced
        period = min(self._timeout / 2, _LONGEST_BEAT if is_settled else _BEAT_WHILE_JOINING)
        if self._beat is None and now - self._beaten_at >= period:
            news = self.group, self.endpoint.name, self._timeout, self._stale
            self._beat = self.endpoint.ask(self.broker, REGISTRY, "heartbeat", *news), self.epoch.id
            self._beaten_at = now
