"""Who leads an Accumulator's group, and how the leader's model reaches the others."""

import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oxcart.moolib import _log
from oxcart.moolib._all_reduce import AllReduce, Epoch
from oxcart.moolib._futures import Future, ask
from oxcart.moolib._gradients import value_of
from oxcart.moolib._trees import map_tensors

# Seconds.
_SEND_MODEL_EVERY = 600.0
_SEND_BUFFERS_EVERY = 12.0
_LONGEST_WITHOUT_MODEL = 1800.0


class Snapshot(NamedTuple):
    version: int
    parameters: list[Tensor]
    buffers: list[Tensor]
    state: Any


class Leadership:
    """The leader calls `take_model` and `take_buffers` at any time. All else is for one thread.

    The election tells the leader who needs the model, so nobody has to ask for it.
    """

    def __init__(
        self, epoch: Epoch, key: tuple[str, ...], parameters: list[Tensor], buffers: list[Tensor]
    ) -> None:
        self.has_had_model = False
        self._key, self._parameters, self._own_buffers = key, parameters, buffers
        self._model_sent_at = self._buffers_sent_at = self._model_seen_at = -math.inf
        self._endpoint = epoch.endpoint
        self._reset(epoch)
        self._endpoint.services[key] = self

    def _reset(self, epoch: Epoch) -> None:
        self._epoch, self.leader, self.is_fetching, self.wants_state = epoch, "", False, False
        self._election: AllReduce | None = None
        self._needy: list[str] = []
        self._sent: list[Future] = []
        # By epoch, since one of an earlier epoch may come late.
        self._models: dict[int, Snapshot] = {}
        self._buffers: dict[int, list[Tensor]] = {}

    def is_leader(self) -> bool:
        return self.leader == self._endpoint.name

    def enter(self, epoch: Epoch, version: int) -> None:
        self._reset(epoch)
        if self._endpoint.name in epoch.members:
            ballot = [(version, self._endpoint.name, self.has_had_model)]
            self._election = AllReduce(epoch, (self._key[-1], "election"), ballot, list.__add__)

    def follow_election(self) -> None:
        if not self._election or not self._election.done():
            return
        ballots, self._election = value_of(self._election), None
        highest, self.leader, _ = max(ballots)
        self._needy = [
            name
            for version, name, has_had_model in ballots
            if name != self.leader and (version != highest or not has_had_model)
        ]
        self.is_fetching = self._endpoint.name in self._needy
        self._model_seen_at = time.monotonic()
        _log.info(f"{self._endpoint.name}: {self.leader!r} leads, at model version {highest}")

    def lead(self) -> None:
        for call in [call for call in self._sent if call.done()]:
            self._sent.remove(call)
            value_of(call)
        self.wants_state = bool(self._needy) or self._is_broadcast_due()
        now = time.monotonic()
        if self._own_buffers and now - self._buffers_sent_at >= _SEND_BUFFERS_EVERY:
            self._buffers_sent_at = now
            self._send(self._followers(), "take_buffers", copy_to_cpu(self._own_buffers))

    def send_model(self, version: int, state: object) -> None:
        if not self.is_leader():
            return
        is_broadcast = self._is_broadcast_due()
        if members := self._followers() if is_broadcast else self._needy:
            parameters, buffers = copy_to_cpu((self._parameters, self._own_buffers))
            self._send(members, "take_model", Snapshot(version, parameters, buffers, state))
        if is_broadcast:
            self._model_sent_at = time.monotonic()
        self._needy, self.wants_state = [], False

    def follow(self, version: int) -> Snapshot | None:
        """Overwrites the model with what has come, if that is for `version` or was waited for."""
        epoch_id, now = self._epoch.id, time.monotonic()
        if buffers := self._buffers.pop(epoch_id, None):
            _overwrite("buffers", self._own_buffers, buffers)
        if now - self._model_seen_at >= _LONGEST_WITHOUT_MODEL:
            self._epoch.needs_replacing = True
        snapshot = self._models.get(epoch_id)
        if snapshot is None or (not self.is_fetching and snapshot.version > version):
            return None
        del self._models[epoch_id]
        self._model_seen_at = now
        if not self.is_fetching and snapshot.version < version:
            return None
        _overwrite("parameters", self._parameters, snapshot.parameters)
        _overwrite("buffers", self._own_buffers, snapshot.buffers)
        self.has_had_model, self.is_fetching = True, False
        return snapshot

    def take_model(self, epoch_id: int, snapshot: Snapshot) -> None:
        self._models[epoch_id] = snapshot

    def take_buffers(self, epoch_id: int, buffers: list[Tensor]) -> None:
        self._buffers[epoch_id] = buffers

    def _is_broadcast_due(self) -> bool:
        return time.monotonic() - self._model_sent_at >= _SEND_MODEL_EVERY

    def _followers(self) -> list[str]:
        return [name for name in self._epoch.members if name != self.leader]

    def _send(self, members: list[str], method: str, what: object) -> None:
        for name in members:
            self._sent.append(ask(self._endpoint, name, self._key, method, self._epoch.id, what))


@torch.inference_mode(False)
def copy_to_cpu(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def _overwrite(kind: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
    if len(ours) != len(theirs):
        raise RuntimeError(f"this model has {len(ours)} {kind}, but the group's has {len(theirs)}")
    pairs = list(zip(ours, theirs, strict=True))
    for index, (target, source) in enumerate(pairs):
        if target.shape != source.shape:
            raise RuntimeError(
                f"number {index} of this model's {kind} has the shape {list(target.shape)}, but "
                f"the group's has {list(source.shape)}"
            )
    for target, source in pairs:
        target.detach().copy_(source)
