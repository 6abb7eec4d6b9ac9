"""moolib's two ways of joining calls, and of dealing a batch's result out to them."""

from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oxcart import Each, Same, _core
from oxcart.moolib._batcher import Batcher
from oxcart.moolib._requests import Reply, Request
from oxcart.moolib._trees import PLAIN, is_container, map_leaves


class _BatchReply:
    """`deal` turns each leaf of a result into an iterator over the calls' parts of it."""

    def __init__(self, replies: list[Reply], deal: Callable[[Any, int], Any]) -> None:
        self._replies, self._deal = replies, deal

    def __call__(self, value: object, /) -> None:
        """If `value` cannot be split or pickled, this raises and the calls fail."""
        try:
            dealers = self._deal(value, len(self._replies))
            for reply in self._replies:
                reply(map_leaves(next, dealers))
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException, /) -> None:
        for reply in self._replies:
            reply.fail(error)


class FixedBatches:
    """Gives `start` each `size` calls. One that does not fit the open batch fails alone."""

    def __init__(self, size: int, device: str, start: Callable[[Request], object]) -> None:
        self._batcher, self._start = Batcher(size, device), start
        self._replies: list[Reply] = []

    def __call__(self, request: Request) -> None:
        self._batcher.stack((request.args, request.kwargs))
        self._replies.append(request.reply)
        if not self._batcher.empty():
            replies, self._replies = self._replies, []
            self._start(Request(_BatchReply(replies, _deal_fixed), *self._batcher.get()))


def outline(request: Request) -> object:
    """Calls can share a dynamic batch if theirs are equal."""

    def describe(leaf: object) -> object:
        return repr((leaf.shape, leaf.dtype, leaf.layout)) if isinstance(leaf, Tensor) else None

    return map_leaves(describe, (request.args, request.kwargs))


def join_dynamic(requests: list[Request]) -> Request:
    texts: set[str] = set()

    def join(*leaves: Any) -> object:
        if isinstance(leaves[0], Tensor):
            return torch.stack(leaves)
        texts.update(leaf for leaf in leaves if isinstance(leaf, str))
        return leaves

    args, kwargs = map_leaves(join, *[(request.args, request.kwargs) for request in requests])
    reply = _BatchReply([request.reply for request in requests], partial(_deal_dynamic, texts))
    return Request(reply, args, kwargs)


def _deal_fixed(result: Any, count: int) -> Any:
    def opens(node: Any) -> bool:
        if not is_container(node) or isinstance(node, Each):
            return False
        has_one_each = _is_collection(node) and len(node) == count > 1
        if has_one_each and not _is_dealt(node, deals_tuples=False):
            raise _ambiguous(node, count)
        return True

    def deal(leaf: Any) -> Iterator[Any]:
        if not isinstance(leaf, Tensor):
            return _deal_object(leaf, count)
        if leaf.dim() == 0 or len(leaf) < count:
            raise _misfit(f"a tensor of shape {list(leaf.shape)}", count)
        rows = leaf.detach().cpu()
        return (rows[index] for index in range(count))

    return map_leaves(deal, result, opens=opens)


def _deal_dynamic(texts: set[str], result: Any, count: int) -> Any:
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

    return map_leaves(deal, result, opens=opens)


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
    if count > 1 and type(leaf) not in PLAIN and _has_entry_for_each(leaf, count):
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
