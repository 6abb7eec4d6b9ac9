"""The packages that Oxcart works without. Asking about one never imports it."""

import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Literal, TypeGuard

if TYPE_CHECKING:
    from torch import Tensor

Extra = Literal["torch", "envs", "plots", "metrics", "cli", "demo"]

# Torch imports this too. If it added its fork hooks while a fork waits, only half would run.
importlib.import_module("concurrent.futures.thread")
_loading_torch = threading.RLock()
os.register_at_fork(
    before=_loading_torch.acquire,
    after_in_parent=_loading_torch.release,
    after_in_child=_loading_torch.release,
)


@contextmanager
def extra(name: Extra) -> Iterator[None]:
    """Around the imports of an extra's packages. If one is missing, it says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name is None:
            raise
        package = error.name.partition(".")[0]
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed; run: pip install 'oxcart[{name}]'",
            name=error.name,
        ) from None


def imported_torch() -> ModuleType | None:
    """Torch, if the program has imported it. Until then no object can be one of torch's."""
    torch = sys.modules.get("torch")
    # Another thread may be in the middle of importing it.
    spec = getattr(torch, "__spec__", None)
    return None if getattr(spec, "__dict__", {}).get("_initializing") else torch


def load_tensor_support() -> ModuleType:
    """Imports torch for the core. A fork waits for that, or its child would find it half done."""
    with _loading_torch:
        return importlib.import_module("oxcart._trees.tensors")


def has_torch() -> bool:
    """Whether torch is installed."""
    if "torch" in sys.modules:
        return sys.modules["torch"] is not None  # None is how a program forbids an import.
    return importlib.util.find_spec("torch") is not None


def is_tensor(value: object) -> "TypeGuard[Tensor]":
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
