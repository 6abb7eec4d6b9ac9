"""moolib's two ways of dealing a batch's result out to its calls."""

from collections import deque
from collections.abc import Iterator
from enum import Enum
from itertools import repeat
from typing import Any

import numpy as np
from torch import Tensor

from oxcart import Each, Same, _core
from oxcart.moolib._trees import is_container, map_leaves

_PLAIN = {type(None), bool, int, float, str, bytes}


def split_fixed(result: Any, count: int) -> list[Any]:
    def opens(node: Any) -> bool:
        if not is_container(node) or isinstance(node, Each):
            return False
        if (
            _is_collection(node)
            and len(node) == count > 1
            and not _is_dealt(node, deals_tuples=False)
        ):
            raise _ambiguous(node, count)
        return True

    def deal(leaf: Any) -> Iterator[Any]:
        if not isinstance(leaf, Tensor):
            return _deal_object(leaf, count)
        if leaf.dim() == 0 or len(leaf) < count:
            raise _misfit(f"a tensor of shape {list(leaf.shape)}", count)
        rows = leaf.detach().cpu()
        return (rows[index] for index in range(count))

    return _parts(map_leaves(deal, result, opens=opens), count)


def split_dynamic(texts: set[str], result: Any, count: int) -> list[Any]:
    """`texts` are the strings among the calls' arguments."""

    def opens(node: Any) -> bool:
        if not is_container(node) or isinstance(node, Each) or _is_tuple_of_values(node):
            return False
        is_by_text = isinstance(node, dict) and len(node) > 1 and node.keys() <= texts
        if node and (is_by_text or _is_collection(node)) and not _is_dealt(node, deals_tuples=True):
            raise _ambiguous(node, count)
        return True

    def deal(leaf: Any) -> Iterator[Any]:
        if isinstance(leaf, Tensor):
            if leaf.shape[:1] != (count,):
                raise _misfit(f"a tensor of shape {list(leaf.shape)}", count)
            return iter(leaf.unbind())
        if type(leaf) is not tuple:
            return _deal_object(leaf, count)
        if len(leaf) != count:
            raise _misfit(f"a tuple of {len(leaf)} values", count)
        return iter(leaf)

    return _parts(map_leaves(deal, result, opens=opens), count)


def _parts(dealers: Any, count: int) -> list[Any]:
    return [map_leaves(next, dealers) for _ in range(count)]


def _is_collection(container: Any) -> bool:
    """Whether its children stand for each other, as items do and fields do not."""
    if isinstance(container, dict):
        return not any(isinstance(key, str | Enum) for key in container)
    if isinstance(container, tuple):
        return type(container) is tuple and len(set(map(type, container))) == 1
    return True


def _is_tuple_of_values(node: Any) -> bool:
    """In a dynamic batch, it has one for each caller."""
    if type(node) is not tuple or not node:
        return False
    return not any(isinstance(item, Tensor | Same) or is_container(item) for item in node)


def _is_dealt(node: Any, deals_tuples: bool) -> bool:
    """Whether it holds something that is split or marked, which makes it a structure."""
    if isinstance(node, Tensor | Each | Same) or (deals_tuples and _is_tuple_of_values(node)):
        return True
    children = node.values() if isinstance(node, dict) else node if is_container(node) else ()
    return any(_is_dealt(child, deals_tuples) for child in children)


def _deal_object(leaf: Any, count: int) -> Iterator[Any]:
    if isinstance(leaf, Same):
        return repeat(leaf.value)
    if isinstance(leaf, Each):
        if len(leaf) != count:
            raise _misfit(f"an Each of {len(leaf)} items", count)
        return iter(leaf)
    if count > 1 and type(leaf) not in _PLAIN and _has_entry_for_each(leaf, count):
        raise _ambiguous(leaf, count)
    return repeat(leaf)


def _has_entry_for_each(leaf: Any, count: int) -> bool:
    if isinstance(leaf, set | frozenset | deque):
        return len(leaf) == count
    _, parts = _core.take_apart(leaf, False)
    return any(isinstance(x, Tensor | np.ndarray) and x.shape[:1] == (count,) for x in parts)


def _ambiguous(node: object, count: int) -> RuntimeError:
    return _misfit(
        f"a {type(node).__name__} that may hold an answer for each. Return an oxcart.Each to give "
        "each call one item, or an oxcart.Same to give all of it to every caller",
        count,
    )


def _misfit(what: str, count: int) -> RuntimeError:
    return RuntimeError(f"the reply to a batch of {count} calls has {what}")
