"""The torch modes that each handler starts with. Without torch, there is nothing to set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oxcart._import_hook import skip_in_this_thread
from oxcart._optional import imported_torch


def current_stream() -> Any:
    """The CUDA stream, and with it the device, or None if the program has not started CUDA."""
    torch = imported_torch()
    return torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None


def make_current(stream: Any) -> None:
    if stream is not None and (torch := imported_torch()):
        # To select a GPU makes a context on it, even if it is the current one and nobody uses it.
        if stream.device != torch.cuda.current_stream().device:
            torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


def start_handler(stream: Any = None) -> bool:
    """Turns gradients off, and makes `stream` current. For a worker, the core calls it.

    Returns whether torch has been imported.
    """
    if torch := imported_torch():
        skip_in_this_thread()
        torch.get_num_threads()  # The first such call gives a thread the program's setting.
        torch._C._set_grad_enabled(False)
        make_current(stream)
    return torch is not None


@contextmanager
def restoring_gradients() -> Iterator[None]:
    """For a thread that serves handlers only for a while."""
    torch = imported_torch()
    were_on = torch.is_grad_enabled() if torch else True
    try:
        yield
    finally:
        if torch := imported_torch():
            torch.set_grad_enabled(were_on)
