"""Pickles a user's code and data for a process that this one starts. `pickle.loads` reads it."""

import copyreg
import importlib
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from oxcart._errors import EncodeError


def dumps(what: str, value: object) -> bytes:
    """Code that goes by value keeps its file and source, and its names in `__main__`."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(_Call(_bind_in_main, value, pickler.main_names))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise EncodeError(f"cannot pickle {what}: {error}") from error
    return file.getvalue()


class _Call:
    """Loads as the function's result. The arguments are pickled in order."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also takes a module with a parametrization, such as `weight_norm`, which torch refuses."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind.__module__ == "torch.nn.utils.parametrize" and "__getstate__" in vars(kind):
            state = kind.__base__.__getstate__(value)
            return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _Pickler(ModelPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.main_names: dict[str, object] = {}  # Of the classes and functions met so far.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            make, arguments = self.dispatch_table[CodeType](value)  # It drops the file's name.
            name = value.co_filename
            return _locate, (_Call(make, *arguments), name, _source_in_memory(name))
        if _is_module_of_its_own_class(value):  # As `torch.backends.cudnn` is. It would be refused.
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type | FunctionType) and _is_named_in_main(value):
            self.main_names[value.__name__] = value
        return super().reducer_override(value)


def _is_module_of_its_own_class(value: object) -> bool:
    if type(value) is ModuleType or not isinstance(value, ModuleType):
        return False
    return sys.modules.get(value.__name__) is value


def _is_named_in_main(value: type | FunctionType) -> bool:
    names = vars(sys.modules["__main__"])
    return value.__module__ == "__main__" and names.get(value.__name__) is value


def _source_in_memory(file_name: str) -> object:
    """As a notebook keeps a cell's. Such an entry has no time of modification."""
    entry = linecache.cache.get(file_name, ())
    return entry if entry[1:2] == (None,) else None


def _locate(code: CodeType, file_name: str, source: Any) -> CodeType:
    if source:
        linecache.cache[file_name] = source
    return code.replace(co_filename=file_name)


def _bind_in_main(value: object, names: dict[str, object]) -> object:
    """Lets plain pickle find them, as `torch.save` and multiprocessing need."""
    vars(sys.modules["__main__"]).update(names)
    return value
