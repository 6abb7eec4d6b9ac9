"""moolib's Accumulator: a state machine that its program polls, over the native all-reduce.

The native Accumulator cannot serve here: it waits for its round, steps the optimizer and picks a
joiner's source by itself, and moolib leaves all three to the program.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oxcart import _checks
from oxcart.moolib import _arguments, _log
from oxcart.moolib._all_reduce import Epoch
from oxcart.moolib._gradients import STATISTICS, ReductionFailed, Slots
from oxcart.moolib._group import Group
from oxcart.moolib._leadership import Leadership, copy_to_cpu
from oxcart.moolib._rpc import Rpc


class Accumulator:
    """Averages gradients across a group, and gives joiners the leader's model. For one thread.

    Without a `group` it makes an Rpc and a group called `name`, and updates that group itself.
    """

    def __init__(
        self,
        name: str,
        parameters: Iterable[Tensor],
        buffers: Iterable[Tensor],
        group: Group | None = None,
    ) -> None:
        self._name = _arguments.text("name", name)
        parameters = [_checks.instance("a parameter", each, Tensor) for each in parameters]
        buffers = [_checks.instance("a buffer", each, Tensor) for each in buffers]
        self._trainable = [each for each in parameters if each.requires_grad]
        for parameter in self._trainable:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._owns_group = group is None
        self._group = (
            Group(Rpc(), name) if group is None else _checks.instance("group", group, Group)
        )
        self._epoch = Epoch(self._group._rpc._endpoint)
        key = "Accumulator", self._group.name(), name
        self._leadership = Leadership(self._epoch, key, parameters, buffers)
        self._has_failed = False  # In this epoch.
        self._version = 0
        self._virtual_batch_size = self._slot_count = 1
        self._slots = self._new_slots()
        self._statistics = dict.fromkeys(STATISTICS, 0)
        self._has_gradients = self._has_new_state = False
        self._state: tuple[Any, ...] = ()  # Empty until there is one, which may be None.

    def connect(self, address: str) -> None:
        """Dials the broker."""
        self._group._rpc.connect(address)

    def update(self) -> None:
        """Never waits. Only here do elections, models and reduced gradients take effect."""
        if self._owns_group:
            self._group.update()
        if (epoch := self._group._membership.epoch) is not self._epoch:
            self._enter(epoch)
        elif not self._has_failed:
            try:
                self._advance()
            except ReductionFailed as error:
                _log.error(f"the accumulator {self._name!r} asks for a new epoch: {error}")
                self._has_failed = self._epoch.needs_replacing = True

    def connected(self) -> bool:
        """The election is over, and this peer leads or has had a model."""
        leadership = self._leadership
        has_model = leadership.is_leader() or leadership.has_had_model
        return self._group.active() and bool(leadership.leader) and has_model

    def get_leader(self) -> str:
        """The member with the highest version, and then name. Empty until it is elected."""
        return self._leadership.leader

    def is_leader(self) -> bool:
        return self._leadership.is_leader()

    def model_version(self) -> int:
        """Rises by one with each delivery of gradients."""
        return self._version

    def set_model_version(self, version: int) -> None:
        """Counts at the next election."""
        self._version = _arguments.integer("the model version", version)

    def wants_state(self) -> bool:
        """The leader must then call `set_state`, or joiners, and so all reductions, stall."""
        return self._leadership.wants_state

    def set_state(self, state: object) -> None:
        """Sends a copy of `state`, with the model, to the members that are due one."""
        self._state = (copy_to_cpu(state),)
        self._leadership.send_model(self._version_of_weights(), *self._state)

    def has_new_state(self) -> bool:
        return self._has_new_state

    def state(self) -> Any:
        """The state that was last received or set. Clears `has_new_state`."""
        if not self._state:
            raise RuntimeError("there is no state yet: wait for has_new_state()")
        self._has_new_state = False
        return self._state[0]

    def wants_gradients(self) -> bool:
        """Whenever it is true, call `reduce_gradients` or `skip_gradients`."""
        return self._group.active() and self._takes_gradients()

    def reduce_gradients(self, batch_size: int) -> None:
        """Contributes each `.grad`, and zeroes it. `batch_size` is counted, but is no weight."""
        batch_size = _arguments.integer("batch_size", batch_size, 0)
        if not self._takes_gradients():
            raise RuntimeError("gradients were reduced or skipped while wants_gradients() is false")
        self._slots.contribute(batch_size)
        if batch_size:
            self.zero_gradients()

    def skip_gradients(self) -> None:
        """Lets the others go on without a contribution from this peer."""
        self.reduce_gradients(0)

    def has_gradients(self) -> bool:
        """Each `.grad` then holds the mean of the group's contributions."""
        return self._has_gradients

    def zero_gradients(self) -> None:
        """For after the optimizer's step. Clears `has_gradients`."""
        for parameter in self._trainable:
            _dense_gradient(parameter).zero_()
        self._has_gradients = False

    def get_gradient_stats(self) -> dict[str, int]:
        """The group's totals for the last delivery."""
        return dict(self._statistics)

    def set_virtual_batch_size(self, size: int) -> None:
        """The fewest samples in a step. It must be the same on all members."""
        self._virtual_batch_size = _arguments.integer("the virtual batch size", size, 0)

    def set_parallel_gradients(self, count: int) -> None:
        """How many steps may be in flight. Set it before training, and the same on all members."""
        count = _arguments.integer("the number of parallel gradients", count, 1)
        if count != self._slot_count:
            self._slot_count = count
            self._slots = self._new_slots()

    def _takes_gradients(self) -> bool:
        is_ready = bool(self._leadership.leader) and not self._leadership.is_fetching
        return is_ready and not self._has_gradients and self._slots.has_room()

    def _version_of_weights(self) -> int:
        return self._version - self._has_gradients

    def _new_slots(self) -> Slots:
        return Slots(self._epoch, self._name, self._trainable, self._slot_count)

    def _enter(self, epoch: Epoch) -> None:
        if self._has_gradients:  # That step will never be taken.
            self._version = self._version_of_weights()
            self.zero_gradients()
        self._epoch, self._has_failed, self._has_new_state = epoch, False, False
        self._slots = self._new_slots()
        self._leadership.enter(epoch, self._version)

    def _advance(self) -> None:
        self._leadership.follow_election()
        if self.is_leader():
            self._leadership.lead()
        elif self.get_leader() and not self._has_gradients and self._adopt_model():
            return  # The program loads the state before it takes another step.
        if not self._has_gradients and (total := self._slots.take_reduced()):
            for parameter, summed in zip(self._trainable, total.pop("sums"), strict=True):
                _dense_gradient(parameter).copy_(summed / max(total["num_gradients"], 1))
            self._statistics, self._has_gradients = total, True
            self._version += 1
        self._slots.follow_count(self._virtual_batch_size)

    def _adopt_model(self) -> bool:
        if snapshot := self._leadership.follow(self._version):
            # A copy, since an optimizer keeps the tensors that it loads, and these may be shared.
            self._state = (copy_to_cpu(snapshot.state),)
            self._version = snapshot.version
            self._has_new_state = True
        return snapshot is not None


@torch.inference_mode(False)
def _dense_gradient(parameter: Tensor) -> Tensor:
    """Optimizers set it to None."""
    if parameter.grad is None or parameter.grad.layout != torch.strided:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.requires_grad:
        parameter.grad = parameter.grad.detach()
    return parameter.grad
