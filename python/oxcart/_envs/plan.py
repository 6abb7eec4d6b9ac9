"""Which envs a pool or a rollout has, and which rows each of them fills."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import gymnasium
from gymnasium.vector import AutoresetMode

from oxcart import _checks
from oxcart._cpus import cpu_count
from oxcart._envs.batch import Spaces
from oxcart._envs.registry import pickle_env_specs
from oxcart._envs.threads import thread_variables
from oxcart._processes.launchers import Launcher, Main
from oxcart._processes.pickling import dumps
from oxcart._processes.settings import Settings

Maker: TypeAlias = Callable[..., Any] | str
# What `make_env` makes: a Gymnasium env, a vector of them, or a PettingZoo env with its agents.
Kind: TypeAlias = Literal["single", "vector", "agents"]

_MOST_ENVS = 1 << 20


class Description(NamedTuple):
    """Of one thing that `make_env` has made."""

    kind: Kind
    rows: int
    spaces: Spaces  # Of one row.
    metadata: dict[str, Any]
    render_mode: str | None


class Layout(NamedTuple):
    kind: Kind
    spaces: Spaces
    starts: list[int]  # The first row of each env, and then the number of rows.

    @classmethod
    def of(cls, descriptions: Mapping[int, Description]) -> "Layout":
        first = descriptions[0]
        for env, other in descriptions.items():
            if other.kind != first.kind:
                raise ValueError(f"env {env} and env 0 must both have agents, or neither")
            for name, space, its in zip(Spaces._fields, first.spaces, other.spaces, strict=True):
                if env and its != space:
                    raise ValueError(f"env {env} has the {name} space {its}, but env 0 {space}")
        rows = (descriptions[env].rows for env in sorted(descriptions))
        return cls(first.kind, first.spaces, [0, *itertools.accumulate(rows)])

    def rows_of(self, first_env: int, count: int = 1) -> slice:
        return slice(self.starts[first_env], self.starts[first_env + count])


class Setup(NamedTuple):
    """What a worker starts with."""

    worker: int
    makers: bytes  # A pickled dict, by env.
    sizes: list[int] | None  # Of each vector env, if they are such.
    registry: list[bytes]  # Gymnasium's specs, each pickled.
    settings: Settings
    autoreset: AutoresetMode
    layout: Layout | None = None  # Not known when the first workers start.


class Plan:
    """The checked arguments. Here a whole vector env counts as one env."""

    def __init__(
        self,
        make_env: Maker | Sequence[Maker],
        num_envs: int | None,
        num_workers: int | None,
        vectorized: bool,
        step_timeout: float | None,
    ) -> None:
        if step_timeout is not None and not _checks.seconds("step_timeout", step_timeout):
            raise ValueError("step_timeout must be more than 0 seconds, or None")
        self.step_timeout = seconds_or_inf("step_timeout", step_timeout)
        count = None if num_envs is None else _checks.integer("num_envs", num_envs, 1, _MOST_ENVS)
        most = (
            cpu_count() if num_workers is None else _checks.integer("num_workers", num_workers, 1)
        )
        self.sizes: list[int] | None = None
        if _checks.flag("vectorized", vectorized):
            if count is None:
                raise TypeError("vectorized needs num_envs")
            self.sizes = [len(share) for share in split(range(count), min(most, count))]
            make = _maker(make_env, gymnasium.make_vec)
            self.makers: list[Callable[[], object]] = [partial(make, size) for size in self.sizes]
        else:
            self.makers = _makers(make_env, count)
        self.workers = min(most, len(self.makers))

    def name(self, env: int) -> str:
        if self.sizes is None:
            return f"env {env}"
        start = sum(self.sizes[:env])
        return f"the vector of envs {start} to {start + self.sizes[env] - 1}"

    def setups(self, shares: Sequence[Iterable[int]], autoreset: AutoresetMode) -> list[Setup]:
        """`shares` has the envs of each worker."""
        registry, settings = pickle_env_specs(), Settings(with_threads=False)
        pickles = [dumps("make_env", {env: self.makers[env] for env in share}) for share in shares]
        return [
            Setup(worker, pickled, self.sizes, registry, settings, autoreset)
            for worker, pickled in enumerate(pickles)
        ]


def launcher(main: Main, with_torch: bool) -> Launcher:
    """Its server outlives the pool, so that later pools start their workers in milliseconds."""
    made = Launcher(main, thread_variables(), with_torch=with_torch, own_groups=True)
    made.keep_server()
    return made


def split(items: range, count: int) -> list[range]:
    bounds = [len(items) * part // count for part in range(count + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(bounds)]


def check_length(name: str, items: Sequence[Any], num_envs: int) -> None:
    if len(items) != num_envs:
        raise ValueError(f"{name} must have {num_envs} items, one for each env, not {len(items)}")


def checked_seed(seed: Any) -> int:
    return _checks.integer("seed", seed, 0, 2**256)


def seconds_or_inf(name: str, limit: float | None) -> float:
    return math.inf if limit is None else _checks.seconds(name, limit)


def _makers(make_env: Maker | Sequence[Maker], count: int | None) -> list[Callable[[], object]]:
    if isinstance(make_env, str) or not isinstance(make_env, Sequence):
        if count is None:
            raise TypeError("num_envs is needed, unless make_env is a list")
        return [_maker(make_env, gymnasium.make)] * count
    if not make_env:
        raise ValueError("make_env cannot be an empty list")
    check_length("make_env", make_env, count or len(make_env))
    return [_maker(each, gymnasium.make) for each in make_env]


def _maker(make_env: Any, by_id: Callable[..., object]) -> Callable[..., object]:
    if isinstance(make_env, str):
        return partial(by_id, make_env.strip())
    checked: Callable[..., object] = _checks.function("make_env", make_env)
    return checked
