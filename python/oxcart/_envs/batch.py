"""Lays a step's actions and results out in shared memory, a column for each array of a space.

Leaves of other spaces, such as Text or Graph, are *loose*: they travel in notes.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from numpy.typing import DTypeLike, NDArray

from oxcart import _core
from oxcart._envs.casts import changed_by_cast
from oxcart._optional import is_tensor

Path: TypeAlias = tuple[str | int, ...]
Loose: TypeAlias = dict[Path, Any]  # Of one env.
Rows: TypeAlias = slice | list[int]

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_CACHE_LINE = 64
_EXACT_INTEGERS = 2**53  # float64 holds all up to this.


class Spaces(NamedTuple):
    observation: Space[Any]
    action: Space[Any]


class _Leaf:
    """A space that is no container, and its place in the tree."""

    def __init__(self, root: str, path: Path, space: Space[Any]) -> None:
        self.name = root + "".join(f"[{key!r}]" for key in path)
        self.path, self.space = path, space
        self.shape = space.shape or ()
        self.column: NDArray[Any] | None = None

    def pick(self, tree: Any) -> Any:
        try:
            for key in self.path:
                tree = tree[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing") from None
        return tree

    def check_shape(self, array: NDArray[Any], shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            raise ValueError(f"{self.name} must have shape {shape}, not {array.shape}")


class _Field:
    """The leaves of a space."""

    def __init__(self, root: str, space: Space[Any]) -> None:
        self._space = space
        self.leaves = [_Leaf(root, path, leaf) for path, leaf in _leaves_of(space, ())]

    def copy(self) -> "_Field":
        other = copy.copy(self)
        other.leaves = [copy.copy(leaf) for leaf in self.leaves]
        return other

    def columns(self) -> list[NDArray[Any]]:
        return [leaf.column for leaf in self.leaves if leaf.column is not None]

    def only_column(self) -> NDArray[Any] | None:
        """None unless the space is one array."""
        return self.leaves[0].column if self.leaves and not self.leaves[0].path else None

    def build(self, values: list[Any]) -> Any:
        return (
            values[0] if values and not self.leaves[0].path else _build(self._space, iter(values))
        )

    def of_env(self, env: int | slice, loose: Loose) -> Any:
        """A tree that is the caller's to keep."""
        return self.build(
            [
                loose[leaf.path]
                if leaf.column is None or leaf.path in loose
                else leaf.column[env].copy()
                for leaf in self.leaves
            ]
        )


def _leaves_of(space: Space[Any], path: Path) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves_of(part, (*path, key))
    else:
        yield path, space


def _build(space: Space[Any], values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build(part, values) for part in space)
    return next(values)


class Batch:
    """The pool and each worker have one, over the same memory. The pool's makes that memory.

    It holds so many `steps` of `rows`. Its columns are those of the step that `seek` has chosen.
    """

    def __init__(
        self,
        of: Spaces,
        rows: int,
        end: _core.EnvChannel | _core.EnvWorkerChannel,
        steps: int = 1,
        info_keys: Sequence[str] = (),
        counters: int = 0,
    ) -> None:
        self.observations = _Field("observation", of.observation)
        self.actions = _Field("actions", of.action)
        self._info_keys = info_keys
        self._arrays = [
            leaf
            for leaf in self.observations.leaves + self.actions.leaves
            if isinstance(leaf.space, _ARRAY_SPACES)
        ]
        kinds: list[tuple[tuple[int, ...], DTypeLike]] = [((), np.float64), *[((), bool)] * 4]
        kinds += [((), np.float64)] * len(info_keys)
        kinds += [(leaf.shape, np.dtype(leaf.space.dtype)) for leaf in self._arrays]
        self._places: list[tuple[tuple[int, ...], DTypeLike, int]] = []
        offset = counters * _CACHE_LINE
        for shape, dtype in kinds:
            self._places.append(((steps, rows, *shape), dtype, offset))
            size = steps * rows * math.prod(shape) * np.dtype(dtype).itemsize
            offset += size + -size % _CACHE_LINE
        if isinstance(end, _core.EnvChannel):
            end.make_batch(offset)
        self.memory = memoryview(end)
        # Each counter is a few integers, on a cache line of its own.
        self.counters = np.ndarray[Any, Any]((counters, _CACHE_LINE // 8), np.int64, self.memory)
        self._all_steps = self._columns_in(self.memory)
        self._step: int | None = None
        self.seek(0)

    @cached_property
    def steps(self) -> "Batch":
        """The same, with all steps on dim 0."""
        return self.over(self.memory, slice(None))

    def seek(self, step: int) -> None:
        if step != self._step:
            self._step = step
            self._show([column[step] for column in self._all_steps])

    def over(self, memory: Any, steps: slice) -> "Batch":
        """A batch whose columns have these steps on dim 0, and keep `memory` alive."""
        other = copy.copy(self)
        other.observations, other.actions = self.observations.copy(), self.actions.copy()
        leaves = other.observations.leaves + other.actions.leaves
        other._arrays = [leaf for leaf in leaves if leaf.column is not None]
        other._show([column[steps] for column in self._columns_in(memory)])
        return other

    def copy_step(self, source: int, target: int, rows: slice) -> None:
        for column in self._all_steps:
            column[target, rows] = column[source, rows]

    def refuse_loose_leaves(self, user: str) -> None:
        for leaf in self.observations.leaves + self.actions.leaves:
            if leaf.column is None:
                raise ValueError(f"{user} needs spaces of arrays, but {leaf.name} is {leaf.space}")

    def _columns_in(self, memory: Any) -> list[NDArray[Any]]:
        return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in self._places]

    def _show(self, columns: list[NDArray[Any]]) -> None:
        # `valid` and `first` are as in an unroll. A pool needs them only for agents.
        self.rewards, self.terminations, self.truncations, self.valid, self.first, *rest = columns
        self.infos = dict(zip(self._info_keys, rest, strict=False))
        for leaf, column in zip(self._arrays, rest[len(self._info_keys) :], strict=True):
            leaf.column = column

    def put_observation(self, env: int | slice, observation: Any) -> Loose:
        """A slice takes a vector env's."""
        loose = {}
        rows = (env.stop - env.start,) if isinstance(env, slice) else ()
        for leaf in self.observations.leaves:
            value, column = leaf.pick(observation) if leaf.path else observation, leaf.column
            if column is None:
                loose[leaf.path] = value
                continue
            array = np.asarray(value)
            if array.shape != rows + leaf.shape:
                leaf.check_shape(array, rows + leaf.shape)
            if array.dtype != column.dtype:
                array = _as_observation(leaf.name, array, column.dtype)
            column[env] = array
        return loose

    def gather_observations(self, rows: Rows, loose: Sequence[Loose]) -> Any:
        """`loose` has an item for each env of the pool."""
        values: list[Any] = []
        for leaf in self.observations.leaves:
            if leaf.column is not None:
                values.append(copy_of(leaf.column, rows))
                continue
            picked = loose[rows] if isinstance(rows, slice) else [loose[env] for env in rows]
            items = [each[leaf.path] for each in picked]
            out: Any = create_empty_array(leaf.space, len(items))
            values.append(concatenate(leaf.space, items, out))
        return self.observations.build(values)

    def put_actions(self, rows: Rows, count: int, actions: Any, may_round: bool) -> list[Loose]:
        """Returns an item for each of the rows, or none if no leaf is loose.

        Floats of another precision than their space's are loose too, unless it `may_round` them.
        """
        loose: dict[Path, list[Any]] = {}
        for leaf in self.actions.leaves:
            value = leaf.pick(actions)
            if leaf.column is None:
                loose[leaf.path] = items = list(iterate(batch_space(leaf.space), value))
                if len(items) != count:
                    raise ValueError(f"{leaf.name} must have {count} items, not {len(items)}")
                continue
            array = _as_array(leaf.name, value)
            leaf.check_shape(array, (count, *leaf.shape))
            are_floats = array.dtype.kind == leaf.column.dtype.kind == "f"
            if array.dtype == leaf.column.dtype or (are_floats and may_round):
                leaf.column[rows] = array
            elif are_floats:
                loose[leaf.path] = list(array)  # Rounding them would change the env's results.
            else:
                leaf.column[rows] = _checked(leaf.name, array, leaf.column.dtype)
        return [dict(zip(loose, row, strict=True)) for row in zip(*loose.values(), strict=True)]


def copy_of(column: NDArray[Any], rows: Rows) -> NDArray[Any]:
    return column[rows].copy() if isinstance(rows, slice) else column[rows]


def _as_array(name: str, value: Any) -> NDArray[Any]:
    if is_tensor(value):
        import torch

        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, list | tuple) and any(map(is_tensor, value)):
        value = [_as_array(name, item) for item in value]
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numbers, not {array.dtype.name}")
    return array


def as_reward(reward: Any) -> Any:
    """NumPy would make a NaN of None, parse a text, and round a large integer."""
    if isinstance(reward, int | np.integer):
        if not -_EXACT_INTEGERS <= reward <= _EXACT_INTEGERS and float(reward) != int(reward):
            raise ValueError(f"a reward must be float64, which cannot hold {reward}")
    elif reward is None or isinstance(reward, str | bytes | np.complexfloating):
        raise TypeError(f"a reward must be a real number, not {reward!r}")
    return reward


def _as_observation(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A space of floats has declared its precision. No other change is made to a value."""
    if array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        raise TypeError(f"{name} must be {dtype}, not {array.dtype}")
    if dtype.kind != "f":
        return array if np.can_cast(array.dtype, dtype) else _checked(name, array, dtype)
    try:
        return _round(array, dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise ValueError(f"{name} must be {dtype}, which cannot hold {largest}") from None


@np.errstate(over="raise", under="ignore")
def _round(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return array.astype(dtype)


def _checked(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if (changed := changed_by_cast(array, dtype)).size:
        raise ValueError(f"{name} must be {dtype}, which cannot hold {changed[0]}")
    return array
