"""Two GPUs for a machine with none, under a CUDA build of torch. Installing them cannot be undone.

A CUDA tensor is host memory under a GPU's name, and its operators run torch's CPU kernels. A
non-blocking transfer happens only once something has waited for it, and until then its target
holds garbage. Like CUDA, it makes a context on a thread's current device when that thread touches
an event or pins memory.
"""

import ctypes
import functools
import os
import threading
import types
import warnings
from collections import deque
from contextlib import contextmanager

import torch
from torch.utils import dlpack
from torch.utils._pytree import tree_leaves, tree_map

COUNT = 2
IS_WANTED = os.environ.get("OXCART_FAKE_CUDA") == "1"

contexts = set()  # The devices that have one.
recorded = []  # For each `record_stream`: the stream, and whether the allocator knew the storage.

_lock = threading.RLock()
_storages = set()
_libraries = []
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}


_thread = _Thread()


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _thread.device if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = _index(device)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = id(self)
        self.queue = deque()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        contexts.add(_thread.device)
        self.queue.append(event.finish)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return not self.queue

    def synchronize(self):
        with _lock:
            while self.queue:
                self.queue.popleft()()


class Event:
    def record(self, stream=None):
        contexts.add(_thread.device)
        self._stream, self._has_passed = stream or current_stream(), False
        self._stream.queue.append(lambda: setattr(self, "_has_passed", True))

    def finish(self):
        with _lock:
            while not self._has_passed:
                self._stream.queue.popleft()()

    def query(self):
        contexts.add(_thread.device)
        return self._has_passed

    def synchronize(self):
        contexts.add(_thread.device)
        self.finish()


@functools.cache
def _default_stream(index):
    return Stream(index)


def current_stream(device=None):
    return _thread.streams.get(_index(device)) or _default_stream(_index(device))


def set_stream(chosen):
    _thread.streams[chosen.device_index] = chosen
    if _thread.device != chosen.device_index:
        set_device(chosen.device)


def set_device(device):
    _thread.device = _index(device)
    contexts.add(_thread.device)


@contextmanager
def device(chosen):
    before, _thread.device = _thread.device, _index(chosen)
    try:
        yield
    finally:
        _thread.device = before


@contextmanager
def stream(chosen):
    with device(chosen.device):
        before = current_stream()
        set_stream(chosen)
        try:
            yield
        finally:
            set_stream(before)


def _relabel(tensor, index):
    """The same memory on that GPU, or for None on the CPU."""
    capsule = dlpack.to_dlpack(tensor.detach())
    place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    place[:] = (1, 0) if index is None else (2, index)
    return dlpack.from_dlpack(capsule)


def _on_host(value):
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return _relabel(value, None)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run_on_host(operator, *args, **kwargs):
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    index = _index(kwargs.get("device") or next(t.device for t in given if t.is_cuda))
    contexts.add(index)
    is_allocation = operator.__name__.startswith("empty")
    if not is_allocation:
        current_stream(index).synchronize()
    views = {}

    def to_host(value):
        view = _on_host(value)
        views[id(view)] = value
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in views and views[id(value)].shape == value.shape:
            return views[id(value)]
        if is_allocation:
            value.untyped_storage().fill_(0x6B)
        tensor = _relabel(value, index)
        _storages.add(tensor.untyped_storage()._cdata)
        return tensor

    args, kwargs = tree_map(to_host, (args, kwargs))
    return tree_map(to_device, operator(*args, **kwargs))


def _copy(target, source, non_blocking=False):
    streams = [current_stream(tensor.device) for tensor in (source, target) if tensor.is_cuda]
    copy = functools.partial(torch.Tensor.copy_, _on_host(target).data, _on_host(source).data)
    if non_blocking and len(streams) == 1:
        streams[0].queue.append(torch.inference_mode()(copy))
    else:
        for each in streams:
            each.synchronize()
        copy()
    return target


def _record_stream(tensor, chosen):
    recorded.append((chosen, tensor.untyped_storage()._cdata in _storages))


def _empty(empty, *args, pin_memory=False, **kwargs):
    tensor = empty(*args, **kwargs)
    if pin_memory:
        contexts.add(_thread.device)
        tensor.untyped_storage().fill_(0x6B)
    return tensor


def _replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kept = "aten::set_", "aten::resize_", "aten::record_stream", "aten::is_pinned"
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if not name.startswith("aten::") or name.startswith(kept):
            continue
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if not operator.is_view:
            library.impl(operator, functools.partial(_run_on_host, operator), "CUDA")
    library.impl("copy_", _copy, "CUDA", allow_override=True)


def install():
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: COUNT,
        "current_device": _index,
        "default_stream": lambda device=None: _default_stream(_index(device)),
        "get_device_properties": lambda device: types.SimpleNamespace(uuid=_index(device)),
        "synchronize": lambda device=None: current_stream(device).synchronize(),
        "_sleep": lambda cycles: None,
    }
    for each in (Stream, Event, current_stream, set_stream, set_device, device, stream):
        replacements[each.__name__] = each
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch._C._ensureCUDADeviceGuardSet()
    torch.empty = functools.partial(_empty, torch.empty)
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.record_stream = _record_stream
    with warnings.catch_warnings(action="ignore"):  # Of kernels that are overridden.
        _replace_kernels()
