"""Who leads an Accumulator's group, and how the leader's model reaches the others."""

import math
import time
from typing import Any, NamedTuple

from oxcart.moolib import _log
from oxcart.moolib._calls import Call
from oxcart.moolib._gradients import ReductionFailed
from oxcart.moolib._membership import Membership
from oxcart.moolib._model import Model, copy_to_cpu, overwrite
from oxcart.moolib._reductions import INACTIVE, Epoch, Reduction

# Seconds.
_SEND_MODEL_EVERY = 600.0
_SEND_BUFFERS_EVERY = 12.0
_LONGEST_WITHOUT_MODEL = 1800.0


class Snapshot(NamedTuple):
    version: int
    parameters: list[Any]
    buffers: list[Any]
    state: Any


class Leadership:
    """The leader calls `take_model` and `take_buffers` at any time. All else is for one thread.

    The election tells the leader who needs the model, so nobody has to ask for it.
    """

    def __init__(self, membership: Membership, name: str, model: Model) -> None:
        self.leader = ""
        self.has_had_model = self.is_fetching = self.wants_state = False
        self._membership, self._endpoint, self._model = membership, membership.endpoint, model
        self._name, self._service = name, ("Accumulator", membership.group, name)
        self._epoch = INACTIVE
        self._election: Reduction | None = None
        self._needy: list[str] = []
        self._sent: list[Call] = []
        # By epoch, since they may come before this member has seen the election end.
        self._models: dict[int, Snapshot] = {}
        self._buffers: dict[int, list[Any]] = {}
        self._model_sent_at = self._buffers_sent_at = self._model_seen_at = -math.inf
        self._endpoint.services[self._service] = self

    def is_leader(self) -> bool:
        return self.leader == self._endpoint.name

    def enter(self, epoch: Epoch, version: int) -> None:
        self._epoch, self._election, self._needy, self._sent = epoch, None, [], []
        self.leader, self.is_fetching, self.wants_state = "", False, False
        self._models, self._buffers = {}, {}
        if self._endpoint.name in epoch.members:
            ballot = [(version, self._endpoint.name, self.has_had_model)]
            reductions = self._membership.reductions
            self._election = reductions.start(epoch, (self._name, "election"), ballot, list.__add__)

    def follow_election(self) -> None:
        if not self._election or not self._election.done():
            return
        election, self._election = self._election, None
        if election.error is not None:
            raise ReductionFailed(election.error)
        highest, self.leader, _ = max(election.value)
        self._needy = [
            name
            for version, name, has_had_model in election.value
            if name != self.leader and (version != highest or not has_had_model)
        ]
        self.is_fetching = self._endpoint.name in self._needy
        self._model_seen_at = time.monotonic()
        _log.info(f"{self._endpoint.name}: {self.leader!r} leads, at model version {highest}")

    def lead(self) -> None:
        self._sent = [call for call in self._sent if not call.done() or call.error]
        if errors := [call.error for call in self._sent if call.error]:
            self._sent = []
            raise ReductionFailed(errors[0])
        self.wants_state = bool(self._needy) or self._is_broadcast_due()
        now = time.monotonic()
        if self._model.buffers and now - self._buffers_sent_at >= _SEND_BUFFERS_EVERY:
            self._buffers_sent_at = now
            self._send(self._followers(), "take_buffers", [*map(copy_to_cpu, self._model.buffers)])

    def send_model(self, version: int, state: object) -> None:
        if not self.is_leader():
            return
        is_broadcast = self._is_broadcast_due()
        if members := self._followers() if is_broadcast else self._needy:
            parameters = [*map(copy_to_cpu, self._model.parameters)]
            buffers = [*map(copy_to_cpu, self._model.buffers)]
            self._send(members, "take_model", Snapshot(version, parameters, buffers, state))
        if is_broadcast:
            self._model_sent_at = time.monotonic()
        self._needy, self.wants_state = [], False

    def follow(self, version: int) -> Snapshot | None:
        """Overwrites the model with what has come, if that is for `version` or was waited for."""
        epoch_id, now = self._epoch.id, time.monotonic()
        if buffers := self._buffers.pop(epoch_id, None):
            overwrite("buffers", self._model.buffers, buffers)
        if now - self._model_seen_at >= _LONGEST_WITHOUT_MODEL:
            self._membership.ask_to_replace(epoch_id)
        snapshot = self._models.get(epoch_id)
        if snapshot is None or (not self.is_fetching and snapshot.version > version):
            return None
        del self._models[epoch_id]
        self._model_seen_at = now
        if not self.is_fetching and snapshot.version < version:
            return None
        overwrite("parameters", self._model.parameters, snapshot.parameters)
        overwrite("buffers", self._model.buffers, snapshot.buffers)
        self.has_had_model, self.is_fetching = True, False
        return snapshot

    def take_model(self, epoch_id: int, snapshot: Snapshot) -> None:
        self._models[epoch_id] = snapshot

    def take_buffers(self, epoch_id: int, buffers: list[Any]) -> None:
        self._buffers[epoch_id] = buffers

    def _is_broadcast_due(self) -> bool:
        return time.monotonic() - self._model_sent_at >= _SEND_MODEL_EVERY

    def _followers(self) -> list[str]:
        return [name for name in self._epoch.members if name != self.leader]

    def _send(self, members: list[str], method: str, what: object) -> None:
        for name in members:
            self._sent.append(self._endpoint.ask(name, self._service, method, self._epoch.id, what))
