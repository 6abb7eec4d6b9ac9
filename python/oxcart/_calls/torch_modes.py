"""Reads and writes what torch keeps for each thread. Coroutines and generators need it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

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
_has_function_modes, _has_dispatch_modes, _has_hooks = (stack.has_items for stack in _STACKS)


class Modes(NamedTuple):
    gradients: bool
    inference: bool
    autocast: tuple[bool, ...]  # For each of `_AUTOCAST_DEVICES`, like the next.
    autocast_dtypes: tuple[torch.dtype, ...]
    autocast_depth: int
    caches_casts: bool
    stacks: tuple[tuple[Any, ...], ...]
    stream: torch.cuda.Stream | None  # It names the current device too.


def _plain(gradients: bool) -> Modes:
    dtypes = tuple(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES))
    return Modes(gradients, False, (False,) * len(dtypes), dtypes, 0, True, ((), (), ()), None)


_PLAIN = _plain(False), _plain(True)
_cuda: Any = torch.cuda


def read() -> Modes:
    """Each step of a coroutine calls it twice, so the usual answer takes few questions."""
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    if (
        depth
        or torch._C._is_any_autocast_enabled()
        or torch.is_inference_mode_enabled()
        or _has_function_modes()
        or _has_dispatch_modes()
        or _has_hooks()
        or not torch.is_autocast_cache_enabled()
    ):
        return Modes(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
            tuple(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES)),
            depth,
            torch.is_autocast_cache_enabled(),
            tuple(stack.read() for stack in _STACKS),
            current_stream(),
        )
    plain = _PLAIN[torch.is_grad_enabled()]
    return plain._replace(stream=current_stream()) if _cuda.is_initialized() else plain


Switch: TypeAlias = tuple[Modes, Any]  # The thread's modes, and the guard of its inference mode.


def switch(modes: Modes | None, gradients: bool) -> Switch:
    """Gives the calling thread `modes` until `undo`. With none, it sets only `gradients`."""
    outer = read()
    own = modes or outer
    if own.stream != outer.stream:
        make_current(own.stream)
    # Inference mode has no setter. Its guard, on leaving, undoes any that was entered since.
    guard: Any = torch._C._InferenceMode(own.inference)
    guard.__enter__()
    torch._C._set_grad_enabled(modes.gradients if modes else gradients)
    if own.autocast_depth or own is not outer:
        _write(own, outer)
    return outer, guard


def undo(made: Switch) -> Modes:
    """Returns the modes that the thread had come to have."""
    outer, guard = made
    inner = read()
    if inner is not outer:
        _write(outer, inner)
    guard.__exit__(None, None, None)
    if inner.stream is not None and inner.stream != outer.stream:
        # The device stays, since to select a GPU that nobody uses makes a context on it.
        is_same = outer.stream is not None and outer.stream.device == inner.stream.device
        make_current(outer.stream if is_same else torch.cuda.default_stream())
    return inner


def _write(modes: Modes, present: Modes) -> None:
    """Sets the autocast modes and the stacks."""
    if not modes.autocast_depth and modes[2:7] == present[2:7]:
        return
    for device, is_enabled, dtype in zip(
        _AUTOCAST_DEVICES, modes.autocast, modes.autocast_dtypes, strict=True
    ):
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
