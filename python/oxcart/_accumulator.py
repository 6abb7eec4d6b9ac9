"""Accumulator: the core runs the rounds, and calls back here for the model and its optimizer."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from oxcart import _checks, _core
from oxcart._errors import Error
from oxcart._groups import Group

_FORMAT = 1


class Accumulator:
    """Keeps the members of `group` on the same weights, while they come and go.

    batch_size: the samples that the group must hold for a step. With None, each member's call of
        `step` waits for one from each of the others.
    extra: further objects with a `state_dict`, by name, for joiners and checkpoints.
    clip: a largest norm, or a function to run once `.grad` holds the group's mean. Like the
        optimizer, it must do the same on every member.
    overlap: `step` starts a round without waiting for it, so gradients may be one version stale.
    key: tells apart the accumulators of one group.
    """

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        batch_size: int | None = None,
        extra: Mapping[str, Any] | None = None,
        clip: float | Callable[[], object] | None = None,
        overlap: bool = False,
        key: str = "",
    ) -> None:
        self._group = _checks.instance("group", group, Group)
        size = None if batch_size is None else _checks.integer("batch_size", batch_size, 1)
        overlap = _checks.flag("overlap", overlap)
        settings = {"batch_size": str(size), "overlap": str(overlap), "clip": _describe_clip(clip)}
        self._learner = _Learner(model, optimizer, extra or {}, clip, settings)
        self._core = _core.Accumulator(
            group._peer,
            group._core,
            self._learner,
            size,
            overlap,
            _checks.instance("key", key, str),
        )
        self._in_use = threading.Lock()

    @property
    def version(self) -> int:
        """The number of steps that the model has had."""
        return self._core.version()

    @property
    def samples(self) -> int:
        """Those of all members, in the last step that was applied here."""
        return self._core.samples()

    def step(self, samples: int) -> bool:
        """Takes each `.grad` as the mean over `samples`, and clears it. 0 passes.

        Returns whether it has applied a step. The model changes only in here and in `flush`. After
        an error, what it took is kept for the next call, unless `clip` or the optimizer raised.
        """
        count = _checks.integer("samples", samples, 0, 2**53)
        with self._alone():
            return self._core.step(count)

    def flush(self) -> bool:
        """Applies the round that `overlap` has left under way, if there is one."""
        with self._alone():
            return self._core.flush()

    def state_dict(self) -> dict[str, Any]:
        """As with torch's own, its tensors are the live ones."""
        return {"format": _FORMAT, "version": self.version, **self._learner.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The group then goes on from whichever member has the highest version."""
        _checks.instance("state", state, Mapping)
        if missing := {"format", "version", "model", "optimizer", "extra"} - state.keys():
            raise ValueError(f"this is no Accumulator's state: it lacks {sorted(missing)}")
        if state["format"] != _FORMAT:
            raise ValueError(f"this release reads format {_FORMAT}, not {state['format']!r}")
        version = _checks.integer("the state's version", state["version"], 0)
        with self._alone():
            self._learner.check(state)
            self._learner.load(state)
            self._core.restore(version)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise Error("this Accumulator is in use, by another thread or by its own step")
        try:
            yield
        finally:
            self._in_use.release()


class _Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        extra: Mapping[str, Any],
        clip: float | Callable[[], object] | None,
        settings: dict[str, str],
    ) -> None:
        self._model = _checks.instance("model", model, nn.Module)
        self._optimizer = _checks.instance("optimizer", optimizer, torch.optim.Optimizer)
        self._extra = dict(_checks.instance("extra", extra, Mapping))
        self._settings = settings
        self._clip = clip if clip is None or callable(clip) else partial(_clip_norm, model, clip)
        for name, each in self._extra.items():
            _checks.instance("a name in extra", name, str)
            if not hasattr(each, "state_dict") or not hasattr(each, "load_state_dict"):
                raise TypeError(f"extra[{name!r}] needs a state_dict and a load_state_dict")
        self._optimized_names()

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self._model.named_parameters())

    def outline(self) -> dict[str, Any]:
        return {
            "model": _describe_all(self._model.state_dict()),
            "optimizer": {
                "class": type(self._optimizer).__name__,
                "param_groups": self._optimized_names(),
            },
            "extra": {name: type(each).__name__ for name, each in self._extra.items()},
            **self._settings,
        }

    def state(self) -> dict[str, Any]:
        return {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "extra": {name: each.state_dict() for name, each in self._extra.items()},
        }

    def portable_state(self) -> Any:
        return _with_plain_dicts(self.state())

    def check(self, state: Mapping[str, Any]) -> None:
        """Torch's own loading changes what fits before it raises about the rest."""
        ours = _shapes(self._model.state_dict()) | dict.fromkeys(self._extra, "an extra")
        theirs = _shapes(state["model"]) | dict.fromkeys(state["extra"], "an extra")
        for name in ours | theirs:
            if (own := ours.get(name, "nothing")) != (other := theirs.get(name, "nothing")):
                raise ValueError(f"{name!r} is {own} here, but {other} in the state")

    def load(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._model.load_state_dict(state["model"])
        for name, each in self._extra.items():
            each.load_state_dict(state["extra"][name])

    def apply(self) -> None:
        if self._clip:
            self._clip()
        self._optimizer.step()

    def _optimized_names(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        groups = [group["params"] for group in self._optimizer.param_groups]
        if any(id(parameter) not in names for group in groups for parameter in group):
            raise ValueError("the optimizer has a parameter that is not the model's")
        return [[names[id(parameter)] for parameter in group] for group in groups]


def _describe_clip(clip: object) -> str:
    if clip is None or callable(clip):
        return "None" if clip is None else "a function"
    if not (norm := _checks.number("clip", clip).real) > 0:
        raise ValueError(f"clip must be a positive norm or a function, not {clip}")
    return str(float(norm))


def _clip_norm(model: nn.Module, norm: float) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), norm)


def _describe_all(state: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{getattr(state[name], 'dtype', '')} {shape}".strip()
        for name, shape in _shapes(state).items()
    }


def _shapes(state: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(tuple(getattr(value, "shape", ()))) for name, value in state.items()}


def _with_plain_dicts(value: Any) -> Any:
    """A scheduler's state may hold a Counter, and an optimizer's a defaultdict."""
    if isinstance(value, dict):
        return {key: _with_plain_dicts(each) for key, each in value.items()}
    return list(map(_with_plain_dicts, value)) if type(value) is list else value
