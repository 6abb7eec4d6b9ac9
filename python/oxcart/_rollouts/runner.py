"""Runs a policy on some rows of an unroll, and keeps its state and its outputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from oxcart import _core
from oxcart._envs.batch import Batch
from oxcart._errors import BatchError, Error

# Makes a tensor of that shape, which is otherwise like the given one.
Allocate: TypeAlias = Callable[[tuple[int, ...], torch.Tensor], torch.Tensor]

# The keys of an unroll that do not come from the policy.
_RESERVED = {"obs", "first", "reward", "terminated", "truncated", "valid", "info", "state"}
_RESERVED |= {"episode_return", "episode_length", "version"}


class Recurrence(NamedTuple):
    initial: Any  # One row's tree of tensors.
    dim: int


def as_tensor(name: str, leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    try:
        return torch.as_tensor(leaf)
    except (TypeError, ValueError, RuntimeError):
        raise BatchError(f"{name} must be a tensor, not {type(leaf).__name__}") from None


def leaf_name(root: str, path: str) -> str:
    return f"{root} at {path!r}" if path else root


class Runner:
    """Calls `policy(obs)`, or `policy(state, obs)` with a `recurrence`."""

    def __init__(
        self,
        policy: Callable[..., Any],
        recurrence: Recurrence | None,
        length: int,
        device: torch.device,
        allocate: Allocate = lambda shape, like: like.new_empty(shape),
    ) -> None:
        self._policy, self._recurrence, self._length = policy, recurrence, length
        self._device, self._allocate = device, allocate
        self._state: _RowState | None = None
        self._pinned: list[torch.Tensor] = []
        self._structure: _core.Structure | None = None
        self._outputs: list[torch.Tensor] = []
        self._columns: dict[str, Any] | None = None

    def act(self, batch: Batch, start: int, t: int, rows: slice) -> None:
        """Chooses the actions of step `t` of the unroll that begins at the batch's step `start`."""
        steps, at = batch.steps, start + t
        leaves = self._upload([column[at, rows] for column in steps.observations.columns()])
        output = self._run(steps.observations.build(leaves), steps.first[at, rows], t)
        if t == 0:
            self._columns = self._flat_columns(steps, start, rows)
        keyed = output if type(output) is dict else {"action": output}
        if self._columns and _core.store_step(self._columns, t, keyed):
            return
        count = rows.stop - rows.start
        has_keys = isinstance(output, Mapping) and "action" in output
        others = {key: each for key, each in output.items() if key != "action"} if has_keys else {}
        self._record(others, t, count)
        batch.seek(at + 1)
        try:
            batch.put_actions(rows, count, output["action"] if has_keys else output, True)
        except (ValueError, TypeError) as error:
            if isinstance(output, Mapping) and not has_keys:
                text = f"the policy's keys {list(output.keys())} lack 'action'"
                raise BatchError(f"{text}, and it is no action itself: {error}") from None
            raise BatchError(f"the policy's {error}") from None

    def outputs(self) -> dict[str, Any]:
        """Of the unroll that has ended, with rows on dim 1. The next one overwrites them."""
        assert self._structure is not None
        outputs: dict[str, Any] = self._structure.build(self._outputs)
        return outputs | {"state": self._state.at_first_step()} if self._state else outputs

    def close(self) -> None:
        pass

    def _flat_columns(self, steps: Batch, start: int, rows: slice) -> dict[str, Any] | None:
        """Where each key goes in this unroll, once the outputs are known."""
        actions = steps.actions.only_column()
        if self._structure is None or actions is None:
            return None
        ours = torch.from_numpy(actions[start + 1 : start + 1 + self._length, rows])
        return {"action": ours, **self._structure.build(self._outputs)}

    def _upload(self, arrays: list[NDArray[Any]]) -> list[torch.Tensor]:
        """Copies, since the policy may write to them or keep them."""
        if self._device.type == "cpu":
            return [torch.from_numpy(array.copy()) for array in arrays]
        tensors = list(map(torch.from_numpy, arrays))
        if not self._pinned:
            with torch.cuda.device(self._device):  # Pinning makes a context on the current GPU.
                self._pinned = [tensor.pin_memory() for tensor in tensors]
        # The last upload from them ended before its actions came back.
        pairs = zip(self._pinned, tensors, strict=True)
        return [pinned.copy_(new).to(self._device, non_blocking=True) for pinned, new in pairs]

    def _run(self, obs: Any, first: NDArray[np.bool_], t: int) -> Any:
        if self._recurrence is None:
            return self._policy(obs)
        if self._state is None:
            self._state = _RowState(self._recurrence, len(first), self._device, self._allocate)
        result = self._policy(self._state.before_step(first, t), obs)
        if not isinstance(result, tuple) or len(result) != 2:
            raise BatchError("a policy with a state must return a tuple (state, output)")
        self._state.replace(result[0])
        return result[1]

    def _record(self, others: dict[str, Any], t: int, rows: int) -> None:
        structure, leaves = _core.take_apart(others, True)
        if self._structure is None:
            if clashing := _RESERVED.intersection(others):
                raise BatchError(f"the policy's keys {sorted(clashing)} are the unroll's own")
            likes = [as_tensor(*each) for each in zip(_names(structure), leaves, strict=True)]
            shapes = [(self._length, rows, *like.shape[1:]) for like in likes]
            self._structure, self._outputs = structure, list(map(self._allocate, shapes, likes))
        else:
            leaves = _aligned("output", self._structure, structure, leaves)
        for index, (kept, leaf) in enumerate(zip(self._outputs, leaves, strict=True)):
            if not _fits(leaf, row := kept[t]):
                leaf = _checked(_names(self._structure)[index], leaf, row)
            row.copy_(leaf)


class RemoteRunner(Runner):
    """Calls a remote function: through a session if it has a State, or else as a local one."""

    def __init__(
        self, function: _core.RemoteFunction, recurrence: Recurrence | None, rows: int, length: int
    ) -> None:
        try:
            self._session: _core.Session | None = function.open(rows)
        except Error as error:
            if type(error) is not Error:  # As for a function that has no State.
                raise
            self._session = None
        carried = None if self._session else recurrence
        super().__init__(self._session or function, carried, length, torch.device("cpu"))

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _run(self, obs: Any, first: NDArray[np.bool_], t: int) -> Any:
        if self._session and first.any():
            self._session.reset(first)
        return super()._run(obs, first, t)


class _RowState:
    def __init__(
        self, recurrence: Recurrence, rows: int, device: torch.device, allocate: Allocate
    ) -> None:
        self._structure, given = _core.take_apart(recurrence.initial, True)
        self._dims = [recurrence.dim % (leaf.dim() + 1) for leaf in given]
        by_row = [leaf.to(device).expand(rows, *leaf.shape) for leaf in given]
        self._initial = [leaf.movedim(0, d) for leaf, d in zip(by_row, self._dims, strict=True)]
        self._leaves = [leaf.contiguous().clone() for leaf in self._initial]
        self._at_first_step = [allocate((1, *leaf.shape), leaf) for leaf in by_row]

    def before_step(self, first: NDArray[np.bool_], t: int) -> Any:
        if self._leaves and first.any():
            mask = torch.tensor(first, device=self._leaves[0].device)
            for i, (initial, dim) in enumerate(zip(self._initial, self._dims, strict=True)):
                is_first = mask.view(-1, *[1] * (initial.dim() - dim - 1))
                self._leaves[i] = torch.where(is_first, initial, self._leaves[i]).contiguous()
        if t == 0:
            for kept, leaf, dim in zip(self._at_first_step, self._leaves, self._dims, strict=True):
                kept[0] = leaf.movedim(dim, 0)
        return self._structure.build(self._leaves)

    def replace(self, state: Any) -> None:
        leaves = _aligned("state", self._structure, *_core.take_apart(state, True))
        for index, (leaf, like) in enumerate(zip(leaves, self._initial, strict=True)):
            if not _fits(leaf, like):
                name = leaf_name("the policy's state", self._structure.paths()[index])
                leaves[index] = _checked(name, leaf, like)
        self._leaves = leaves

    def at_first_step(self) -> Any:
        return self._structure.build(self._at_first_step)


def _names(structure: _core.Structure) -> list[str]:
    return [leaf_name("the policy's output", path) for path in structure.paths()]


def _aligned(what: str, ours: _core.Structure, theirs: _core.Structure, leaves: Any) -> list[Any]:
    try:
        return ours.align(theirs, leaves)
    except BatchError as error:
        raise BatchError(f"the policy's {what} has changed in structure {error}") from None


def _fits(leaf: Any, like: torch.Tensor) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape == like.shape and leaf.dtype == like.dtype


def _checked(name: str, leaf: Any, like: torch.Tensor) -> torch.Tensor:
    tensor = as_tensor(name, leaf)
    if not _fits(tensor, like):
        raise BatchError(
            f"{name} must be {like.dtype} of shape {tuple(like.shape)}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    return tensor
