"""Copies a state dict into a module, if all of it fits."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

_MOST_NAMED = 5


def load(module: torch.nn.Module, state: object, what: str) -> None:
    """`load_state_dict` copies what fits before it complains, so all is checked first."""
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"{what} is a {type(state).__name__}, and not a state dict")
    own = module.state_dict(keep_vars=True)
    own_keys, given_keys = _by_plain_name(own), _by_plain_name(state)
    faults = [f"it lacks {key!r}" for name, key in own_keys.items() if name not in given_keys]
    faults += [f"the module lacks {key!r}" for n, key in given_keys.items() if n not in own_keys]

    targets: dict[int, torch.Tensor] = {}
    for name, key in own_keys.items():
        if name not in given_keys:
            continue
        target, value = own[key], state[given_keys[name]]
        if isinstance(target, torch.Tensor) and not key.endswith("_extra_state"):
            if isinstance(value, np.ndarray | np.generic):
                value = torch.from_numpy(np.asarray(value))
            if fault := _misfit(target, value):
                faults.append(f"{key!r} {fault}")
            if id(target) in targets:
                continue  # It is tied to an earlier one, and a copy onto itself does nothing.
            targets[id(target)] = target
        own[key] = value
    if faults:
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        raise ValueError(f"{what} does not fit the module: {'; '.join(faults[:_MOST_NAMED])}{more}")

    made = [target for target in targets.values() if not torch.nn.parameter.is_lazy(target)]
    with torch.inference_mode(any(target.is_inference() for target in made)):
        module.load_state_dict(own)


def _by_plain_name(keys: Iterable[str]) -> dict[str, str]:
    """Without what `torch.compile` and `DistributedDataParallel` add, which one end may lack."""
    names = {f".{key}".replace("._orig_mod.", "."): key for key in keys}
    while names and all(name.startswith(".module.") for name in names):
        names = {name.removeprefix(".module"): key for name, key in names.items()}
    return names


def _misfit(target: torch.Tensor, value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return f"is a {type(value).__name__}, and not a tensor"
    if torch.nn.parameter.is_lazy(target):
        return None
    if target.is_meta:
        return "has no memory in the module, where it is on the meta device"
    if value.shape != target.shape:
        return f"has the shape {tuple(value.shape)}, and the module's has {tuple(target.shape)}"
    if (value.layout, value.is_quantized) != (target.layout, target.is_quantized):
        return "is sparse or quantized at only one end"
    return None
