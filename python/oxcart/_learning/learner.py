"""A model with its optimizers, as an Accumulator's core uses it."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from oxcart import _checks
from oxcart._learning import optimizers, plain_state
from oxcart._learning.model_tensors import ModelTensors, buffers_with_data
from oxcart._logs import logger


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        extra: Mapping[str, Any],
        clip: float | Callable[[], object] | None,
        scaler: torch.amp.GradScaler | None,
        settings: dict[str, str],
    ) -> None:
        self._model = _checks.instance("model", model, nn.Module)
        self.tensors = ModelTensors(model)
        self._optimizers = optimizers.listed(optimizer)
        self._extra = dict(_checks.instance("extra", extra, Mapping))
        self._settings = {**settings, "clip": _describe_clip(clip)}
        self._clip = clip if clip is None or callable(clip) else partial(_clip_norm, model, clip)
        self._scaler = None
        if (
            scaler is not None
            and _checks.instance("scaler", scaler, torch.amp.GradScaler).is_enabled()
        ):
            self._scaler = scaler
            self._settings["scaler"] = "a GradScaler"
        for name, each in self._extra.items():
            _checks.instance("a name in extra", name, str)
            if not hasattr(each, "state_dict") or not hasattr(each, "load_state_dict"):
                raise TypeError(f"extra[{name!r}] needs a state_dict and a load_state_dict")
        for each in self._optimizers:
            self._optimized_names(each)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """What is made under the caller's inference mode could not be updated by a later step."""
        with torch.inference_mode(False), torch.no_grad():
            yield

    def sparse_parameters(self) -> set[str]:
        """SparseAdam takes only sparse gradients. Torch's other optimizers all take dense ones."""
        sparse = [each for each in self._optimizers if isinstance(each, torch.optim.SparseAdam)]
        return {name for each in sparse for group in self._optimized_names(each) for name in group}

    def outline(self) -> dict[str, Any]:
        return {
            "model": _describe_all(self._model.state_dict()),
            "optimizer": self._of_optimizers(
                lambda each: {
                    "class": type(each).__name__,
                    "param_groups": self._optimized_names(each),
                }
            ),
            "extra": {name: type(each).__name__ for name, each in self._extra.items()},
            **self._settings,
        }

    def checkpoint(self) -> dict[str, Any]:
        return _with_conversions(*plain_state.for_checkpoint(self._state()))

    def portable_state(self, allow_pickle: bool) -> dict[str, Any]:
        return _with_conversions(*plain_state.for_peer(self._state(), allow_pickle))

    def check(self, state: Mapping[str, Any]) -> None:
        """Torch's own loading changes what fits before it raises about the rest."""
        if misfit := _misfit(_shapes(self._model.state_dict()), _shapes(state["model"])):
            try:  # A module may resize itself as it loads, or convert an older version's state.
                copy.deepcopy(self._model).load_state_dict(state["model"])
            except Exception as error:
                raise ValueError(misfit) from error
        extras = (dict.fromkeys(each, "an extra") for each in (self._extra, state["extra"]))
        if misfit := _misfit(*extras):
            raise ValueError(misfit)
        ours = [_group_sizes(each.state_dict()) for each in self._optimizers]
        theirs = [_group_sizes(each) for each in _as_list(state["optimizer"])]
        if ours != theirs:
            raise ValueError(
                f"the optimizers' groups have {ours} parameters here, but {theirs} in the state"
            )

    def load(self, state: Mapping[str, Any]) -> None:
        """Nothing here shares memory with `state` afterwards."""
        parts = {key: value for key, value in state.items() if key != "conversions"}
        state = plain_state.restore(
            parts, state.get("conversions", ()), self._state(), _is_copied_on_loading
        )
        self._model.load_state_dict(state["model"])
        self._load_buffers(state.get("buffers", {}))
        saved_types = {
            parameter: state["model"].get(name, parameter).dtype
            for name, parameter in self._model.named_parameters()
        }
        for optimizer, saved in zip(self._optimizers, _as_list(state["optimizer"]), strict=True):
            optimizers.load(optimizer, saved, saved_types)
        if self._scaler and "scaler" in state:
            self._scaler.load_state_dict(state["scaler"])
        for name, each in self._extra.items():
            if isinstance(each, Optimizer):
                optimizers.load(each, state["extra"][name], saved_types)
            else:
                each.load_state_dict(state["extra"][name])

    def load_portable(self, state: dict[str, Any]) -> None:
        if not hasattr(state["model"], "_metadata"):
            # The first release sends no versions. Its modules are the same as these.
            state["model"] = OrderedDict(state["model"])
            state["model"]._metadata = getattr(self._model.state_dict(), "_metadata", {})
        self.load(state)

    def loss_scale(self) -> float:
        if not self._scaler:
            return 1.0
        if self._scaler._per_optimizer_states:
            raise ValueError(
                "an Accumulator unscales the gradients itself: call only its scaler's scale(), and "
                "give it the norm or the function to clip with"
            )
        return self._scaler.get_scale()

    def apply(self) -> None:
        if self._clip:
            self._clip()
        for optimizer in self._optimizers:
            optimizer.step()
        self._update_scale(0.0)

    def skip(self) -> None:
        self._update_scale(math.inf)
        change = f"; the loss scale is {self._scaler.get_scale():g}" if self._scaler else ""
        logger.warning("a step is skipped, since a gradient is not finite%s", change)

    def _update_scale(self, gradient: float) -> None:
        """A scaler learns whether a step overflowed only by unscaling a gradient itself."""
        if self._scaler:
            stand_in = torch.zeros(
                (), dtype=torch.float32, device=next(self._model.parameters()).device
            )
            stand_in.grad = self._scaler.scale(torch.full_like(stand_in, gradient))
            self._scaler.unscale_(torch.optim.SGD([stand_in]))
            self._scaler.update()

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "model": self._model.state_dict(),
            "optimizer": self._of_optimizers(lambda each: each.state_dict()),
            "extra": {name: each.state_dict() for name, each in self._extra.items()},
        }
        buffers = buffers_with_data(self._model).items()
        if unsaved := {name: each.detach() for name, each in buffers if name not in state["model"]}:
            state["buffers"] = unsaved
        if self._scaler:
            state["scaler"] = self._scaler.state_dict()
        return state

    def _load_buffers(self, saved: Mapping[str, Tensor]) -> None:
        """Those that are not persistent. One of another shape is a cache, and stays as it is."""
        for name, buffer in buffers_with_data(self._model).items():
            if name in saved and saved[name].shape == buffer.shape:
                module, _, attribute = name.rpartition(".")
                value = saved[name].to(buffer)
                if buffer.layout != torch.strided or buffer.is_inference() or 0 in buffer.stride():
                    setattr(self._model.get_submodule(module), attribute, value.clone())
                else:
                    buffer.detach().copy_(value)

    def _of_optimizers(self, describe: Callable[[Optimizer], Any]) -> Any:
        described = [describe(each) for each in self._optimizers]
        return described[0] if len(described) == 1 else described

    def _optimized_names(self, optimizer: Optimizer) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        groups = [group["params"] for group in optimizer.param_groups]
        if any(id(parameter) not in names for group in groups for parameter in group):
            raise ValueError("the optimizer has a parameter that is not the model's")
        return [[names[id(parameter)] for parameter in group] for group in groups]


def _with_conversions(state: dict[str, Any], conversions: list[Any]) -> dict[str, Any]:
    return {**state, "conversions": conversions} if conversions else state


def _is_copied_on_loading(keys: plain_state.Keys) -> bool:
    return keys[0] in ("model", "buffers") and not keys[1].endswith("_extra_state")


def _as_list(optimizers: Any) -> list[Any]:
    return optimizers if isinstance(optimizers, list) else [optimizers]


def _describe_clip(clip: object) -> str:
    if clip is None or callable(clip):
        return "None" if clip is None else "a function"
    if not (norm := _checks.number("clip", clip).real) > 0:
        raise ValueError(f"clip must be a positive norm or a function, not {clip}")
    return str(float(norm))


def _clip_norm(model: nn.Module, norm: float) -> None:
    """As `clip_grad_norm_`, which cannot measure a sparse gradient."""
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    total = nn.utils.get_total_norm(
        [each._values() if each.is_sparse else each for each in gradients]
    )
    nn.utils.clip_grads_with_norm_(model.parameters(), norm, total)


def _describe_all(state: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{getattr(state[name], 'dtype', '')} {shape}".strip()
        for name, shape in _shapes(state).items()
    }


def _shapes(state: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: "lazy" if is_lazy(value) else str(tuple(getattr(value, "shape", ())))
        for name, value in state.items()
    }


def _misfit(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    for name in {**ours, **theirs}:
        own, other = ours.get(name, "nothing"), theirs.get(name, "nothing")
        if own != other and (own != "lazy" or name not in theirs):
            return f"{name!r} is {own} here, but {other} in the state"
    return None


def _group_sizes(optimizer_state: Mapping[str, Any]) -> list[int]:
    return [len(group["params"]) for group in optimizer_state.get("param_groups", ())]
