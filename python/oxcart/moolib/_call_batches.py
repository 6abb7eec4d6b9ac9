"""moolib's two ways of joining calls, and of dealing out their result."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from oxcart.moolib._joiner import Joiner
from oxcart.moolib._replies import RpcDeferredReturn, Work
from oxcart.moolib._requests import Request
from oxcart.moolib._trees import is_container, map_leaves, map_tensors


class FixedBatches:
    """Gives `start` each `size` calls. One that does not fit the open batch fails alone."""

    def __init__(self, size: int, device: str, start: Callable[[Work], object]) -> None:
        self._joiner = Joiner(size, device, 0)
        self._start = start
        self._requests: list[Request] = []

    def __call__(self, request: Request) -> None:
        finished = self._joiner.stack((request.args, request.kwargs))
        self._requests.append(request)
        for args, kwargs in finished:
            requests, self._requests = self._requests, []
            self._start((RpcDeferredReturn(requests, _split_fixed), args, kwargs))


def _split_fixed(result: Any, count: int) -> list[Any]:
    def on_cpu(tensor: Tensor) -> Tensor:
        if tensor.dim() == 0 or len(tensor) < count:
            raise _misfit(f"a tensor of shape {list(tensor.shape)}", count)
        return tensor.detach().cpu()

    def row(index: int, tensor: Tensor) -> Tensor:
        return tensor[index]

    result = map_tensors(on_cpu, result)
    return [map_tensors(partial(row, index), result) for index in range(count)]


def outline(request: Request) -> object:
    """Calls can share a dynamic batch if theirs are equal."""

    def describe(leaf: object) -> object:
        return repr((leaf.shape, leaf.dtype, leaf.layout)) if isinstance(leaf, Tensor) else None

    return map_leaves(describe, (request.args, request.kwargs))


def join_dynamic(requests: list[Request]) -> Work:
    def join(*leaves: Any) -> object:
        return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves

    args, kwargs = map_leaves(join, *[(request.args, request.kwargs) for request in requests])
    return RpcDeferredReturn(requests, _split_dynamic), args, kwargs


def _split_dynamic(result: Any, count: int) -> list[Any]:
    def deal(leaf: Any) -> Iterator[Any]:
        if isinstance(leaf, Tensor):
            if leaf.shape[:1] != (count,):
                raise _misfit(f"a tensor of shape {list(leaf.shape)}", count)
            return iter(leaf.unbind())
        if type(leaf) is not tuple:
            return repeat(leaf)
        if len(leaf) != count:
            raise _misfit(f"a tuple of {len(leaf)} values", count)
        return iter(leaf)

    dealers = map_leaves(deal, result, opens=_is_structure)
    return [map_leaves(next, dealers) for _ in range(count)]


def _is_structure(node: Any) -> bool:
    """A plain tuple of plain values is not: it has one for each caller."""
    if type(node) is not tuple or not node:
        return is_container(node)
    return any(isinstance(item, Tensor) or is_container(item) for item in node)


def _misfit(what: str, count: int) -> RuntimeError:
    return RuntimeError(f"the reply to a batch of {count} calls has {what}")
