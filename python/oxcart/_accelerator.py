"""What the core asks of a GPU, through torch's Python API. It imports this when it first needs one.

Any thread may call these functions. CUDA makes a context, of some hundred megabytes, on the
current device of each thread that touches an event or pins memory, and a new thread's is device 0.
So everything runs under a guard for the device that it names.
"""

import functools
import logging
from collections.abc import Callable

from oxcart._optional import extra

with extra("torch"):
    import torch
    from torch import Tensor


class Event:
    """A point in the work of the device's current stream."""

    def __init__(self, index: int) -> None:
        self._index = index
        with torch.cuda.device(index):
            self._event = torch.cuda.current_stream().record_event()

    def has_passed(self) -> bool:
        with torch.cuda.device(self._index):
            return bool(self._event.query())

    def wait(self) -> None:
        with torch.cuda.device(self._index):
            self._event.synchronize()

    def hold_current_stream(self) -> None:
        with torch.cuda.device(self._index):
            torch.cuda.current_stream().wait_event(self._event)


def open_device(index: int) -> int:
    """A negative index stands for the calling thread's current device."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0 or index >= count:
        name = "cuda" if index < 0 else f"cuda:{index}"
        raise ValueError(f"cannot use the device {name}: torch finds {count} CUDA devices")
    current = torch.cuda.current_device()  # It starts CUDA, too.
    return current if index < 0 else index


def make_current(index: int) -> None:
    torch.cuda.set_device(index)


def allocate(nbytes: int, index: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", index))


def allocate_pinned(nbytes: int, index: int) -> Tensor:
    with torch.cuda.device(index):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def use_on_current_stream(tensors: list[Tensor], index: int) -> None:
    stream = torch.cuda.current_stream(index)
    for tensor in tensors:
        tensor.record_stream(stream)


def copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def upload(sources: list[Tensor], index: int) -> tuple[list[Tensor], Event]:
    with torch.cuda.device(index), torch.cuda.stream(_upload_stream(index)):
        return _queue_copies(sources, allocate, index), Event(index)


def download(sources: list[Tensor], index: int) -> tuple[list[Tensor], Event]:
    return _queue_copies(sources, allocate_pinned, index), Event(index)


def try_kernel(launch: Callable[[int], str | None], index: int) -> bool:
    """`launch` takes a `cudaStream_t`, and returns why the kernel cannot run, if it cannot."""
    if torch.version.hip:  # A ROCm build of torch calls its GPUs CUDA too.
        reason: str | None = "it is written for CUDA, and not ROCm"
    else:
        with torch.cuda.device(index):
            reason = launch(torch.cuda.current_stream().cuda_stream)
    if reason is not None:
        _log_once(f"copies on cuda:{index} use torch's operators, not Oxcart's kernel: {reason}")
    return reason is None


def upload_table(table: Tensor, index: int) -> Tensor:
    """Torch's allocators keep both buffers from reuse until the stream has passed the launch."""
    pinned = allocate_pinned(table.nbytes, index).copy_(table)
    return _queue_copies([pinned], allocate, index)[0]


def run_operators(steps: list[tuple[Tensor, Tensor | int]]) -> None:
    for target, source in steps:
        if isinstance(source, int):
            target.fill_(source)
        else:
            target.copy_(source)


def _queue_copies(
    sources: list[Tensor], allocate_target: Callable[[int, int], Tensor], index: int
) -> list[Tensor]:
    return [
        allocate_target(source.nbytes, index).copy_(source, non_blocking=True) for source in sources
    ]


@functools.cache
def _upload_stream(index: int) -> torch.cuda.Stream:
    """From the pool of high priority, which the streams that users make do not share by default."""
    return torch.cuda.Stream(index, priority=-1)  # type: ignore[no-untyped-call]


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("oxcart").info(message)
