"""moolib's Group."""

import torch
from torch import Tensor

from oxcart import _checks
from oxcart.moolib import _arguments
from oxcart.moolib._broker import member_service
from oxcart.moolib._futures import AllReduce
from oxcart.moolib._membership import Membership
from oxcart.moolib._reductions import Op
from oxcart.moolib._rpc import Rpc


class Group:
    """Makes `rpc` a member of the group `name`, for as long as `update` is polled."""

    def __init__(self, rpc: Rpc, name: str) -> None:
        self._rpc = _checks.instance("rpc", rpc, Rpc)
        endpoint = rpc._endpoint
        self._membership: Membership = endpoint.services.setdefault(
            member_service(_arguments.text("name", name)), Membership(endpoint, name)
        )

    def update(self) -> bool:
        """Sends the heartbeat, and expires all-reduces. True if the epoch has changed."""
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
        return self._membership.group

    def set_timeout(self, seconds: float, /) -> None:
        """How long this member may go without an update. It is 10 s at first."""
        self._membership.set_timeout(_arguments.seconds("the timeout", seconds))

    def set_sort_order(self, order: int, /) -> None:
        """Counts from the next epoch."""
        self._membership.sort_order = _arguments.integer("the sort order", order)

    def set_broker_name(self, name: str, /) -> None:
        self._membership.set_broker(_arguments.text("name", name))

    def all_reduce(
        self, name: str, data: object, /, op: Op | None = None, *, num_trees: int = 1
    ) -> AllReduce:
        """Combines every member's `data` with `op(a, b)`, or sums their tensors.

        `op` must be commutative and associative, and may change `a`. `num_trees` is ignored.
        """
        _arguments.text("name", name)
        epoch, reductions = self._membership.epoch, self._membership.reductions
        if op is not None:
            _checks.function("op", op)
            if torch.is_inference_mode_enabled():  # Or it could not change what was made here.
                op = torch.inference_mode()(op)
        elif not isinstance(data, Tensor):
            raise RuntimeError(f"all_reduce needs an op for a {type(data).__name__}")
        if self._rpc.get_name() not in epoch.members:
            raise RuntimeError(f"cannot all_reduce: this peer is not a member of {self.name()!r}")
        if reductions.is_in_flight(name):
            raise RuntimeError(f"an all_reduce named {name!r} is in flight already")
        return AllReduce(reductions.start(epoch, name, data, op or _sum, on_pool=op is not None))


def _sum(ours: Tensor, theirs: Tensor) -> Tensor:
    if ours.shape != theirs.shape:
        raise ValueError(f"members gave the shapes {list(ours.shape)} and {list(theirs.shape)}")
    return ours.detach().cpu() + theirs
