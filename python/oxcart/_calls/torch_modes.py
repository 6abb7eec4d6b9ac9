"""Reads and writes what torch keeps for each thread. Only coroutines need this module."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from oxcart._calls.handler_modes import current_stream, make_current


class _Stack(NamedTuple):
    """One of torch's stacks of modes or hooks, which have no public interface."""

    has_items: Callable[[], object]
    pop: Callable[[], Any]
    push: Callable[[Any], object]

    def read(self) -> tuple[Any, ...]:
        if not self.has_items():
            return ()
        items = self.replace(())
        self.replace(items)
        return items

    def replace(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        old = []
        while self.has_items():
            old.append(self.pop())
        for item in items:
            self.push(item)
        return tuple(reversed(old))


_top_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def _pop_hooks() -> Any:
    hooks = _top_hooks()
    torch._C._autograd._pop_saved_tensors_default_hooks()
    return hooks


_STACKS = (
    _Stack(
        torch._C._len_torch_function_stack,
        torch._C._pop_torch_function_stack,
        torch._C._push_on_torch_function_stack,
    ),
    _Stack(
        torch._C._len_torch_dispatch_stack,
        partial(torch._C._pop_torch_dispatch_stack, None),
        torch._C._push_on_torch_dispatch_stack,
    ),
    _Stack(
        _top_hooks,
        _pop_hooks,
        lambda hooks: torch._C._autograd._push_saved_tensors_default_hooks(*hooks),
    ),
)
_ACCELERATOR = torch.accelerator.current_accelerator()
_AUTOCAST_DEVICES = sorted({"cpu", "cuda", _ACCELERATOR.type if _ACCELERATOR else "cpu"})


class Modes(NamedTuple):
    gradients: bool
    inference: bool
    autocast: list[tuple[bool, torch.dtype]]  # For each of `_AUTOCAST_DEVICES`.
    autocast_depth: int
    caches_casts: bool
    stacks: list[tuple[Any, ...]]
    stream: torch.cuda.Stream | None  # It names the current device too.


def read() -> Modes:
    torch.autocast_increment_nesting()
    return Modes(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        [
            (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _AUTOCAST_DEVICES
        ],
        torch.autocast_decrement_nesting(),
        torch.is_autocast_cache_enabled(),
        [stack.read() for stack in _STACKS],
        current_stream(),
    )


class Switch:
    """Gives the calling thread `modes` until `undo`."""

    def __init__(self, modes: Modes) -> None:
        self._outer = read()
        if modes.stream != self._outer.stream:
            make_current(modes.stream)
        # Inference mode has no setter. Its guard, on leaving, undoes any that was entered since.
        self._guard = torch.inference_mode(modes.inference)
        self._guard.__enter__()
        torch.set_grad_enabled(modes.gradients)
        _write(modes, self._outer)

    def undo(self) -> Modes:
        """Returns the modes that the thread had come to have."""
        inner, outer = read(), self._outer
        _write(outer, inner)
        self._guard.__exit__(None, None, None)
        if inner.stream is not None and inner.stream != outer.stream:
            # The device stays, since to select a GPU that nobody uses makes a context on it.
            is_same = outer.stream is not None and outer.stream.device == inner.stream.device
            make_current(outer.stream if is_same else torch.cuda.default_stream())
        return inner


def _write(modes: Modes, present: Modes) -> None:
    if modes.autocast != present.autocast:
        for device, (is_enabled, dtype) in zip(_AUTOCAST_DEVICES, modes.autocast, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
    for _ in range(present.autocast_depth, modes.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(modes.autocast_depth, present.autocast_depth):
        torch.autocast_decrement_nesting()
    torch.set_autocast_cache_enabled(modes.caches_casts)
    if modes.autocast_depth or present.autocast_depth:
        torch.clear_autocast_cache()  # The weights may change while a coroutine waits.
    for stack, items, old in zip(_STACKS, modes.stacks, present.stacks, strict=True):
        if items or old:
            stack.replace(items)
