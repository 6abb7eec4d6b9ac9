"""Rebuilds subclasses of dict and UserDict without running code that a sender chose."""

import copy
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from oxcart._trees.classes import attributes_of

# A defaultdict's factory, by name; the attributes that mirror the item of their name, or None if
# the mapping is its own `__dict__`; and its other attributes.
State: TypeAlias = tuple[str | None, list[str] | None, dict[str, object]]

_BASES = defaultdict, OrderedDict, dict, UserDict
_FACTORIES: dict[str | None, type | None] = {None: None} | {
    cls.__name__: cls
    for cls in (bool, int, float, str, bytes, list, tuple, set, dict, OrderedDict, Counter, deque)
}
# A state is never split, so it holds nothing that could have an entry for each row.
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
# How Hugging Face's BatchEncoding and BatchFeature were made. Both work with None for these.
_PROVENANCE = {"_encodings", "_n_sequences", "skip_tensor_conversion"}
_HEAP_TYPE = 1 << 9  # In `type.__flags__`. A class that lacks it is written in C.


def base_of(cls: type) -> type[Any] | None:
    """The class that stores the items, if `cls` has no state but those and its attributes."""
    for ancestor in set(cls.__mro__) - {*_BASES, object}:
        members = vars(ancestor)
        if members.get("__slots__") or "__del__" in members or not ancestor.__flags__ & _HEAP_TYPE:
            return None
    return next((base for base in _BASES if base in cls.__mro__), None)


def state_of(mapping: Any, items: dict[Any, object]) -> State | None:
    """What `build` needs besides the items. None if that would not give the mapping back."""
    if (base := base_of(type(mapping))) is None:
        return None
    is_own_dict = getattr(mapping, "__dict__", None) is mapping
    attributes: dict[str, Any] = {} if is_own_dict else attributes_of(mapping)
    stored = attributes.pop("data", None) if base is UserDict else dict(base.items(mapping))
    if type(stored) is not dict or list(stored) != list(items):
        return None
    if any(stored[key] is not item for key, item in items.items()):
        return None

    if any(cls.__module__.startswith("transformers.") for cls in type(mapping).__mro__):
        attributes |= dict.fromkeys(attributes.keys() & _PROVENANCE)
    mirrors = {name for name in attributes.keys() & items if attributes[name] is items[name]}
    others = {name: attributes[name] for name in sorted(attributes.keys() - mirrors)}
    factory = mapping.default_factory if base is defaultdict else None
    factory_name = getattr(factory, "__name__", None)
    if _FACTORIES.get(factory_name) is not factory or set(map(type, others.values())) - _SCALARS:
        return None
    return factory_name, None if is_own_dict else sorted(mirrors), others


def build(cls: type, items: dict[Any, object], state: State) -> object:
    """The items alone, unless `cls` can be rebuilt."""
    if (base := base_of(cls)) is None:
        return items
    factory_name, mirrors, others = state
    attributes = {**others, **{name: items[name] for name in mirrors or ()}}
    allocate: Any = base.__new__
    mapping = allocate(cls)
    if base is UserDict:
        attributes["data"] = items
    else:
        store = (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__
        for key, item in items.items():
            store(mapping, key, item)
    if base is defaultdict:
        object.__setattr__(mapping, "default_factory", _FACTORIES[factory_name])
    if mirrors is None:
        object.__setattr__(mapping, "__dict__", mapping)
    elif attributes:
        vars(mapping).update(attributes)
    return mapping


def build_like(original: Mapping[Any, object], items: dict[Any, object]) -> object:
    """For a mapping of this process, whose code may run. `items` has its keys."""
    cls: type[Any] = type(original)
    if (state := state_of(original, dict(original.items()))) is not None:
        return build(cls, items, state)
    with suppress(TypeError):  # Torch's collation gives a dict then too.
        if not isinstance(original, dict | UserDict):
            return cls(items)  # A copy could share its store with the original.
        mapping = copy.copy(original)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    return items
