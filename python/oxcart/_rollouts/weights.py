"""Copies a policy, and carries later versions of its weights to the copy."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oxcart._errors import EncodeError
from oxcart._processes.pickling import ModelPickler


class Version(NamedTuple):
    tensors: list[Any]
    settings: dict[tuple[int, str], object]  # By module and name: the numbers that have changed.


class Weights:
    """What can change in a policy: the tensors that it reaches, and the numbers on its modules.

    The policy may be a module, or a method or a function that refers to some.
    """

    def __init__(self, modules: list[torch.nn.Module], others: list[torch.Tensor]) -> None:
        self._modules, self._others = modules, others
        self._first_settings = self._settings()
        self._changed: set[tuple[int, str]] = set()

    def is_empty(self) -> bool:
        return not self._modules and not self._others

    def tensors(self) -> list[torch.Tensor]:
        """Modules are asked each time, since one may replace a buffer."""
        found = {id(tensor): tensor for module in self._modules for tensor in _own_tensors(module)}
        return [*found.values(), *self._others]

    def capture(self, keep: Callable[[torch.Tensor], object]) -> Version:
        settings = self._settings()
        self._changed.update(key for key, _ in settings.items() ^ self._first_settings.items())
        changed = {key: settings[key] for key in self._changed & settings.keys()}
        return Version([keep(tensor.detach()) for tensor in self.tensors()], changed)

    @torch.no_grad()
    def load(self, version: Version) -> None:
        tensors = self.tensors()
        if [each.shape for each in tensors] != [each.shape for each in version.tensors]:
            raise ValueError("the policy's weights have changed in number or shape")
        for tensor, value in zip(tensors, version.tensors, strict=True):
            tensor.copy_(value)
        for (module, name), setting in version.settings.items():
            setattr(self._modules[module], name, setting)

    def _settings(self) -> dict[tuple[int, str], object]:
        return {
            (index, name): value
            for index, module in enumerate(self._modules)
            for name, value in vars(module).items()
            if isinstance(value, int | float | np.number)
        }


class PolicyCopy(NamedTuple):
    policy: Callable[..., Any]
    weights: Weights
    source: Weights  # Those of the original.


def copy_policy(policy: Callable[..., Any], device: str | None) -> PolicyCopy:
    """Its tensors go to `device`, or stay on theirs."""
    file = io.BytesIO()
    finder = _Finder(file)
    try:
        finder.dump(policy)
        modules = list(finder.modules.values())
        owned = {id(tensor) for module in modules for tensor in _own_tensors(module)}
        others = [
            each for each in finder.kept.values() if torch.is_tensor(each) and id(each) not in owned
        ]
        finder.dump((modules, others))  # Its memo makes these the policy's own.
        kept = {key: _copied(each, device) for key, each in finder.kept.items()}
    except (pickle.PickleError, TypeError, ValueError, RuntimeError) as error:
        raise EncodeError(f"cannot copy the policy: {error}") from error
    file.seek(0)
    copier = _Copier(file, kept)
    copy, (its_modules, its_others) = copier.load(), copier.load()
    for module in its_modules:
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # Or cuDNN would gather them at each call.
    return PolicyCopy(copy, Weights(its_modules, its_others), Weights(modules, others))


def device_of(policy: object) -> torch.device:
    """That of the policy's first weight, or else the CPU."""
    owner = getattr(policy, "__self__", policy)
    if isinstance(owner, torch.nn.Module):
        tensors = [*owner.parameters(), *owner.buffers()]
    else:
        finder = _Finder(io.BytesIO())
        with suppress(Exception):  # It runs here as it is, so it need not pickle.
            finder.dump(policy)
        tensors = [each for module in finder.modules.values() for each in module.parameters()]
        tensors += filter(torch.is_tensor, finder.kept.values())
    return tensors[0].device if tensors else torch.device("cpu")


class Packed(NamedTuple):
    """A tensor that pickles quickly, whatever its dtype."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Packed":
        flat = tensor.cpu().contiguous().view(-1)
        return cls(tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().copy())

    def unpack(self) -> torch.Tensor:
        if not self.data.size:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


def _own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _copied(value: object, device: str | None) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().to(device or value.device, copy=True)
    return (
        torch.nn.Parameter(copy, value.requires_grad)
        if isinstance(value, torch.nn.Parameter)
        else copy
    )


class _Finder(ModelPickler):
    """Leaves tensors out, and classes too: one that was loaded by value would replace its own."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.kept: dict[int, Any] = {}
        self.modules: dict[int, torch.nn.Module] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, torch.nn.Module):
            self.modules[id(value)] = value
        if not isinstance(value, torch.Tensor | type | ModuleType):
            return None
        self.kept[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        # One that went by name would go on using the originals, or a worker's own import of them.
        if isinstance(value, FunctionType) and _uses_global_weights(value, set()):
            return self._dynamic_function_reduce(value)
        return super().reducer_override(value)


def _uses_global_weights(value: object, seen: set[FunctionType]) -> bool:
    value = value.__self__ if isinstance(value, MethodType) else value
    if not isinstance(value, FunctionType):
        return isinstance(value, torch.nn.Module | torch.nn.Parameter)
    if value in seen:
        return False
    seen.add(value)
    names = value.__globals__.keys() & set(_names_in(value.__code__))
    return any(_uses_global_weights(value.__globals__[name], seen) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _Copier(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: dict[int, object]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, key: int) -> object:
        return self._kept[key]
