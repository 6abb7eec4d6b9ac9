"""Replay: checks the types of its arguments. The rest is in the core."""

import os
from typing import Any, NamedTuple, Self, final

from oxcart import _checks, _core
from oxcart._checks import Device

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Sample(NamedTuple):
    """Items of a Replay, with the `ids` that `update` takes and their importance `weights`."""

    data: Any
    ids: Any
    weights: Any


@final
class Replay:
    """Keeps the newest `capacity` rows, and draws them in proportion to `priority ** alpha`.

    Any threads may use it, and `peer.expose(replay)` serves it.

    window: `add` takes unrolls, whose steps `capacity` counts, and an item is so many steps.
    min_size: the items that `sample` waits for.
    samples_per_insert: whichever of `add` and `sample` is ahead of this ratio of items waits.
    device: of the samples that this process draws. The rows are always on the host.
    """

    def __init__(
        self,
        capacity: int,
        *,
        window: int | None = None,
        alpha: float = 0.0,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        seed: int | None = None,
        device: Device = "cpu",
    ) -> None:
        ratio = samples_per_insert
        self._core = _core.Replay(
            _checks.integer("capacity", capacity, 1),
            None if window is None else _checks.integer("window", window, 1),
            _checks.real("alpha", alpha),
            _checks.integer("min_size", min_size, 1),
            None if ratio is None else _checks.real("samples_per_insert", ratio),
            None if seed is None else _checks.integer("seed", seed, 0, 2**64 - 1),
            _checks.device(device),
        )

    def __init_subclass__(cls) -> None:
        raise TypeError("a Replay is served without Python, so hold one instead of subclassing it")

    @classmethod
    def load(cls, path: _Path, *, device: Device = "cpu") -> Self:
        """The replay that `save` wrote. A file that is cut or damaged raises ValueError."""
        replay = cls.__new__(cls)
        replay._core = _core.Replay.load(_file_name(path), _checks.device(device))
        return replay

    def add(self, tree: object, priority: object = None, *, timeout: float | None = None) -> None:
        """Copies in all the rows of `tree`, or none. By default they get the highest priority."""
        self._core.add(tree, priority, timeout)

    def sample(self, n: int, *, beta: float = 1.0, timeout: float | None = None) -> Sample:
        """Draws `n` items with replacement. Raises Timeout if it may not do so in time."""
        n, beta = _checks.integer("n", n, 1), _checks.real("beta", beta)
        return Sample(*self._core.sample(n, beta, timeout))

    def update(self, ids: object, priorities: object) -> int:
        """Returns how many of the ids are of items that it holds. It ignores the others."""
        return self._core.update(ids, priorities)

    def len(self) -> int:
        """The items that can be drawn."""
        return self._core.size()

    __len__ = len

    def __bool__(self) -> bool:
        """True even with no item, so that `if replay:` tells a replay from None."""
        return True

    def stats(self) -> dict[str, int]:
        """Its size, and counts of the items that have been added, drawn and updated."""
        return self._core.stats()

    def save(self, path: _Path) -> None:
        """Replaces the file in one step. Other threads and callers go on meanwhile."""
        self._core.save(_file_name(path))


def _file_name(path: _Path) -> bytes:
    if b"\0" in (name := os.fsencode(path)):
        raise ValueError("a path cannot hold a null byte")
    return name
