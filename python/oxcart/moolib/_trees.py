"""moolib's trees: dicts, lists and tuples. Unlike in Oxcart's, any other object is one leaf."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

PLAIN = {type(None), bool, int, float, str, bytes}


def is_container(node: object) -> bool:
    if not isinstance(node, tuple):
        return isinstance(node, (list, dict))
    # Namedtuples, and results such as topk's. Other subclasses have constructors of their own.
    return type(node) is tuple or hasattr(node, "_make") or hasattr(node, "n_fields")


def tuple_of(cls: type, children: list[Any]) -> Any:
    return getattr(cls, "_make", cls)(children)


def map_leaves(
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    opens: Callable[[Any], bool] = is_container,
) -> Any:
    """Rebuilds `tree` from `function(leaf, *what the others have in its place)`.

    Dicts are matched by key: extra keys are ignored, and a missing one is a KeyError.
    """
    if not opens(tree):
        return function(tree, *others)
    for other in others:
        _check_alike(tree, other)
    keys = tree if isinstance(tree, dict) else range(len(tree))
    children = [
        map_leaves(function, tree[key], *[other[key] for other in others], opens=opens)
        for key in keys
    ]
    if isinstance(tree, tuple):
        return tuple_of(type(tree), children)
    rebuilt = copy.copy(tree)
    for key, child in zip(keys, children, strict=True):
        if child is not tree[key]:
            rebuilt[key] = child
    return rebuilt


def replace(
    kind: type[T],
    function: Callable[[T], Any],
    tree: Any,
    of_subclass: Callable[[Any], Any] = lambda container: container,
) -> Any:
    """Maps the leaves of one kind. Every call passes through it, hence the short cuts.

    `of_subclass` then maps each outermost container that is no plain dict, list or tuple.
    """
    cls = type(tree)
    if cls in PLAIN:
        return tree
    if cls is tuple or cls is list:
        return cls([replace(kind, function, child, of_subclass) for child in tree])
    if cls is dict:
        return {key: replace(kind, function, child, of_subclass) for key, child in tree.items()}
    if isinstance(tree, kind):
        return function(tree)
    if not is_container(tree):
        return tree
    return of_subclass(
        map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)
    )


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return replace(Tensor, function, tree)


def _check_alike(container: Any, other: Any) -> None:
    kind = next(kind for kind in (dict, list, tuple) if isinstance(container, kind))
    if not isinstance(other, kind):
        raise RuntimeError(f"the batch has a {kind.__name__} where a {type(other).__name__} came")
    if not isinstance(container, dict) and len(other) != len(container):
        raise RuntimeError(
            f"the batch has a {kind.__name__} of {len(container)} where one of {len(other)} came"
        )
