"""Accumulator: the core runs the rounds, and calls back here for the model and its optimizer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from oxcart import _checks, _core
from oxcart._errors import Error
from oxcart._learning.groups import Group
from oxcart._locks import call_holding
from oxcart._optional import extra as needs_extra

if TYPE_CHECKING:
    import torch

_FORMAT = 1


class Accumulator:
    """Keeps the members of `group` on the same weights, while they come and go.

    optimizer: one, or a list of them for different parts of the model.
    batch_size: the samples that the group must hold for a step. With None, each member's call of
        `step` waits for one from each of the others.
    extra: further objects with a `state_dict`, by name, for joiners and checkpoints.
    clip: a largest norm, or a function to run once `.grad` holds the group's mean. Like the
        optimizer, it must do the same on every member.
    scaler: a GradScaler. Scale each loss with it, and leave the rest of its calls to `step`.
    overlap: `step` starts a round without waiting for it, so gradients may be one version stale.
    key: tells apart the accumulators of one group.
    """

    def __init__(
        self,
        group: Group,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        batch_size: int | None = None,
        extra: Mapping[str, Any] | None = None,
        clip: float | Callable[[], object] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        overlap: bool = False,
        key: str = "",
    ) -> None:
        with needs_extra("torch"):
            from oxcart._learning.learner import Learner

        self._group = _checks.instance("group", group, Group)
        size = None if batch_size is None else _checks.integer("batch_size", batch_size, 1)
        overlap = _checks.flag("overlap", overlap)
        settings = {"batch_size": str(size), "overlap": str(overlap)}
        self._learner = Learner(model, optimizer, extra or {}, clip, scaler, settings)
        self._core = _core.Accumulator(
            group._peer,
            group._core,
            self._learner,
            size,
            overlap,
            _checks.instance("key", key, str),
            self._learner.sparse_parameters(),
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

    @property
    def metrics(self) -> Any:
        """The sample-weighted mean of the metrics that went into that step, or None."""
        return self._core.metrics()

    @property
    def skipped(self) -> int:
        """The steps that were skipped here, because the group's gradient was not finite."""
        return self._core.skipped()

    def step(self, samples: int, *, metrics: object = None) -> bool:
        """Takes each `.grad` as the mean over `samples`, and clears it. 0 passes.

        `metrics` is a tree of numbers and tensors, each a mean over the same samples.

        Returns whether it has applied a step. The model changes only in here and in `flush`. After
        an error, what it took is kept for the next call, unless `clip` or the optimizer raised.
        """
        count = _checks.integer("samples", samples, 0, 2**53)
        return self._update(lambda: self._core.step(count, metrics, self._learner.loss_scale()))

    def flush(self) -> bool:
        """Applies the round that `overlap` has left under way, if there is one."""
        return self._update(self._core.flush)

    def state_dict(self) -> dict[str, Any]:
        """As with torch's own, its tensors are the live ones. It loads with `weights_only=True`."""
        return {"format": _FORMAT, "version": self.version, **self._learner.checkpoint()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The group then goes on from whichever member has the highest version."""
        _checks.instance("state", state, Mapping)
        if missing := {"format", "version", "model", "optimizer", "extra"} - state.keys():
            raise ValueError(f"this is no Accumulator's state: it lacks {sorted(missing)}")
        if state["format"] != _FORMAT:
            raise ValueError(f"this release reads format {_FORMAT}, not {state['format']!r}")
        version = _checks.integer("the state's version", state["version"], 0)

        def load() -> None:
            self._learner.check(state)
            self._learner.load(state)
            self._core.restore(version)

        self._update(load)

    def _update(self, work: Callable[[], bool | None]) -> bool:
        def run() -> bool:
            with self._learner.updating():
                return bool(work())

        if (has_stepped := call_holding(self._in_use, 0, run)) is None:
            raise Error("this Accumulator is in use, by another thread or by its own step")
        return has_stepped
