"""Turns functions and objects into definitions for the core."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, partialmethod
from inspect import Parameter, Signature
from typing import Any, Literal, TypeVar

from oxcart import _checks, _core, _signatures
from oxcart._batching.options import Batching
from oxcart._calls.coroutine_modes import OwnGenerator
from oxcart._calls.event_loop import EventLoop
from oxcart._calls.handler_modes import current_stream
from oxcart._calls.state import OnClose, State, Steps
from oxcart._optional import imported_torch

F = TypeVar("F", bound=Callable[..., Any] | Steps)

_MARK = "_oxcart_batching"
_STATE_MARK = "_oxcart_state"
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Definition:
    name: str
    function: Callable[..., Any]  # The `start`, if there is a `step`.
    is_async: bool
    batch: Batching | None = None
    signature: Signature = _ANY_ARGUMENTS
    devices: tuple[str, ...] = ()
    loop_thread: int | None = None
    stream_at_define: object = field(default_factory=current_stream)
    queue: _core.RunQueue | None = None
    yields: Literal["no", "yes", "maybe"] = "no"
    state: State | None = None
    step: Callable[..., Any] | None = None
    on_close: OnClose | None = None

    @property
    def stream(self) -> object:
        """The CUDA stream that each call starts on, unless the function has a GPU of its own."""
        return self.stream_at_define if set(self.devices) <= {"cpu"} else None

    @property
    def iterate(self) -> type[OwnGenerator] | None:
        return None if self.yields == "no" else OwnGenerator

    def placed(self, devices: tuple[str, ...]) -> "Definition":
        if any(device != "cpu" for device in self.devices) and self.devices != devices:
            raise ValueError("define and its Batching name different devices; give it in one place")
        return replace(self, devices=devices)

    def on(self, loop: EventLoop) -> "Definition":
        overlaps = self.is_async or self.yields != "no"
        return replace(
            self,
            function=partial(loop.start, self.function, overlaps, self.stream),
            step=self.step and partial(loop.start, self.step, overlaps, self.stream),
            on_close=self.on_close and partial(loop.call_and_wait, self.on_close),
            loop_thread=loop.thread.ident,
            queue=loop.queue,
        )


def batched(batching: Batching | None = None, *, state: State | None = None) -> Callable[[F], F]:
    """Marks a method to be batched once its object is exposed. Local calls are left as they are.

    With `state`, it is called through sessions, and needs no `batching`.
    """
    if state is None or batching is not None:
        _checks.instance("the argument of batched", batching, Batching)
    if state is not None:
        _checks.instance("state", state, State)

    def mark(method: F) -> F:
        setattr(getattr(method, "__func__", method), _MARK, batching)
        setattr(getattr(method, "__func__", method), _STATE_MARK, state)
        return method

    return mark


def define_function(
    name: str, given: Callable[..., Any] | Steps, batch: Batching | None, state: State | None = None
) -> Definition:
    batch, state = (
        batch or _marked(given, _MARK, Batching),
        state or _marked(given, _STATE_MARK, State),
    )
    if isinstance(given, Steps):
        is_async = _is_async(given.start) or _is_async(given.step)
        definition = Definition(
            name, given.start, is_async, state=state, step=given.step, on_close=given.on_close
        )
    else:
        definition = Definition(
            name,
            _checks.function("fn", given),
            _is_async(given),
            yields=_yields(given),
            state=state,
            on_close=state.on_close if state else None,
        )
    return _with_batch(definition, batch) if batch else definition


def _marked(function: object, mark: str, kind: type) -> Any:
    value = getattr(function, mark, None)
    return value if isinstance(value, kind) else None


def _with_batch(definition: Definition, batch: Batching) -> Definition:
    signature = _signature_of(definition.function)
    state, step = definition.state, definition.step
    if state and not step:
        signature = _without_state(definition.name, signature)
    _check_paths(definition.name, batch, signature)
    function = _taking_names(definition.function, signature)
    if batch.isolate_errors:
        step = step and _on_a_copy(step)
        function = _on_a_copy(function) if state and callable(state.initial) else function
    devices = _checks.devices(batch.device)
    return replace(
        definition, function=function, step=step, batch=batch, signature=signature, devices=devices
    )


def _without_state(name: str, signature: Signature) -> Signature:
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind > Parameter.VAR_POSITIONAL:
        raise TypeError(f"{name!r} has a State, so it must take that as its first argument")
    first, *rest = parameters
    return signature if first.kind == first.VAR_POSITIONAL else signature.replace(parameters=rest)


def _on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a batch that may run again: it must not find its objects changed by the first run."""

    def call(state: Any, /, **named: Any) -> Any:
        try:
            copied = copy.deepcopy(state)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"isolate_errors needs a state that can be deep-copied: {error}"
            ) from None
        return function(copied, **named)

    return call


def define_methods(obj: object) -> list[Definition]:
    """The public methods, and the attributes that are Steps. It evaluates no property.

    A module's callers get its own methods and its state dict, but not the likes of `half`.
    """
    own = getattr(obj, "__dict__", {})
    steps = [name for name in own if isinstance(own[name], Steps) and not name.startswith("_")]
    names = dict.fromkeys(_method_names(type(obj)) + steps)
    return [define_function(name, getattr(obj, name), None) for name in names]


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


def _layers(function: Any) -> list[Any]:
    """What a call runs, from the outside in. A context manager's generator does not count."""
    if (
        getattr(function, "__globals__", None) is vars(contextlib)
        and "helper" in function.__code__.co_name
    ):
        return [function]
    inner: Any = function.func if isinstance(function, partial) else inspect.unwrap(function)
    if inner is function and _module_base(type(function)):
        inner = inner.forward
    return [function, type(function).__call__, *(_layers(inner) if inner is not function else ())]


def _is_async(function: Callable[..., Any]) -> bool:
    layers = _layers(function)
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in layers)


def _yields(function: Callable[..., Any]) -> Literal["no", "yes", "maybe"]:
    """A decorator may pass a generator on, or use it up."""
    found = [_is_generator(layer) for layer in _layers(function)]
    return "yes" if any(found[:2]) else "maybe" if any(found) else "no"


def _is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _is_from_torch(cls: type, name: str) -> bool:
    if (module := _module_base(cls)) is None or name in ("state_dict", "load_state_dict"):
        return False
    return getattr(cls, name) is getattr(module, name, None)


def _module_base(cls: type) -> type | None:
    """`torch.nn.Module`, if `cls` derives from it."""
    torch = imported_torch()
    return torch.nn.Module if torch and issubclass(cls, torch.nn.Module) else None


def _is_method(member: object) -> bool:
    if isinstance(member, classmethod | staticmethod | partialmethod | Steps):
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
    """The core names every argument of a batched function but its state. See its `Signature`."""
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind < Parameter.VAR_POSITIONAL]
    rest = next((p.name for p in parameters if p.kind == Parameter.VAR_POSITIONAL), "")

    def call(*state: Any, **named: Any) -> Any:
        args = [*state]
        for name in positional:
            if name not in named:
                break
            args.append(named.pop(name))
        args += named.pop(rest, ()) if rest else ()
        return function(*args, **{name.removeprefix("**"): arg for name, arg in named.items()})

    return call
