"""Turns functions and objects into definitions for the core."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, partialmethod
from inspect import Parameter, Signature
from typing import Any, TypeVar

from oxcart import _checks, _signatures
from oxcart._batching.options import Batching
from oxcart._calls.event_loop import EventLoop
from oxcart._calls.handler_modes import current_stream
from oxcart._optional import imported_torch

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "_oxcart_batching"
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Definition:
    name: str
    function: Callable[..., Any]
    is_async: bool
    batch: Batching | None = None
    signature: Signature = _ANY_ARGUMENTS
    devices: tuple[str, ...] = ()
    loop_thread: int | None = None
    stream_at_define: object = field(default_factory=current_stream)

    @property
    def stream(self) -> object:
        """The CUDA stream that each call starts on, unless the function has a GPU of its own."""
        return self.stream_at_define if set(self.devices) <= {"cpu"} else None

    def placed(self, devices: tuple[str, ...]) -> "Definition":
        if any(device != "cpu" for device in self.devices) and self.devices != devices:
            raise ValueError("define and its Batching name different devices; give it in one place")
        return replace(self, devices=devices)

    def on(self, loop: EventLoop) -> "Definition":
        function = partial(loop.start, self.function, self.is_async, self.stream)
        return replace(self, function=function, loop_thread=loop.thread.ident)


def batched(batching: Batching) -> Callable[[F], F]:
    """Marks a method to be batched once its object is exposed. Local calls are left as they are."""
    _checks.instance("the argument of batched", batching, Batching)

    def mark(method: F) -> F:
        setattr(getattr(method, "__func__", method), _MARK, batching)
        return method

    return mark


def define_function(name: str, function: Callable[..., Any], batch: Batching | None) -> Definition:
    is_async = _is_async(function)
    if batch is None and not isinstance(batch := getattr(function, _MARK, None), Batching):
        return Definition(name, function, is_async)
    signature = _signature_of(function)
    _check_paths(name, batch, signature)
    return Definition(
        name,
        _taking_names(function, signature),
        is_async,
        batch,
        signature,
        _checks.devices(batch.device),
    )


def define_methods(obj: object) -> list[Definition]:
    """The public methods. It evaluates no property.

    A module's callers get its own methods and its state dict, but not the likes of `half`.
    """
    return [define_function(name, getattr(obj, name), None) for name in _method_names(type(obj))]


def has_async_methods(cls: object) -> bool:
    """Whether it is a class, and `define_methods` would find any."""
    names = _method_names(cls) if isinstance(cls, type) else []
    return any(_is_async(getattr(cls, name)) for name in names)


def _method_names(cls: type) -> list[str]:
    return [
        name
        for name in dir(cls)
        if not name.startswith("_")
        and _is_method(inspect.getattr_static(cls, name))
        and not _is_from_torch(cls, name)
    ]


def _is_async(function: Callable[..., Any]) -> bool:
    layers = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, layers))


def _is_from_torch(cls: type, name: str) -> bool:
    if (module := _module_base(cls)) is None or name in ("state_dict", "load_state_dict"):
        return False
    return getattr(cls, name) is getattr(module, name, None)


def _module_base(cls: type) -> type | None:
    """`torch.nn.Module`, if `cls` derives from it."""
    torch = imported_torch()
    return torch.nn.Module if torch and issubclass(cls, torch.nn.Module) else None


def _is_method(member: object) -> bool:
    if isinstance(member, classmethod | staticmethod | partialmethod):
        return True
    return callable(member) and hasattr(type(member), "__get__") and not isinstance(member, type)


def _signature_of(function: Any) -> Signature:
    """A decorator's own, if it names parameters, and otherwise that of what it wraps."""
    target = function.forward if _module_base(type(function)) else function
    try:
        own = _signatures.signature(target, follow_wrapped=False)
    except ValueError:
        own = _ANY_ARGUMENTS
    if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own.parameters.values()):
        return own
    try:
        return _signatures.signature(target)
    except ValueError:  # Most built-in functions have none.
        return _ANY_ARGUMENTS


def _check_paths(name: str, batch: Batching, signature: Signature) -> None:
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if Parameter.VAR_KEYWORD in kinds:
        return
    for option, rules in ("values", batch.values), ("pad", batch.pad):
        for path in rules if isinstance(rules, Mapping) else ():
            if path and path.partition(".")[0] not in signature.parameters:
                raise ValueError(
                    f"the path {path!r} in {option} must start with a parameter of {name!r}, "
                    f"which has {list(signature.parameters)}"
                )


def _taking_names(function: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    """The core gives a batched function every argument by name. See `Signature` there."""
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind < Parameter.VAR_POSITIONAL]
    rest = next((p.name for p in parameters if p.kind == Parameter.VAR_POSITIONAL), "")

    def call(**named: Any) -> Any:
        args = []
        for name in positional:
            if name not in named:
                break
            args.append(named.pop(name))
        args += named.pop(rest, ()) if rest else ()
        return function(*args, **{name.removeprefix("**"): arg for name, arg in named.items()})

    return call
