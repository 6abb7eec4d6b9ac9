"""moolib's two ways of joining calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oxcart.moolib._joiner import Joiner
from oxcart.moolib._replies import RpcDeferredReturn, Work
from oxcart.moolib._requests import Request
from oxcart.moolib._splitting import split_dynamic, split_fixed
from oxcart.moolib._trees import map_leaves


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
            self._start((RpcDeferredReturn(requests, split_fixed), args, kwargs))


def outline(request: Request) -> object:
    """Calls can share a dynamic batch if theirs are equal."""

    def describe(leaf: object) -> object:
        return repr((leaf.shape, leaf.dtype, leaf.layout)) if isinstance(leaf, Tensor) else None

    return map_leaves(describe, (request.args, request.kwargs))


def join_dynamic(requests: list[Request]) -> Work:
    texts: set[str] = set()

    def join(*leaves: Any) -> object:
        if isinstance(leaves[0], Tensor):
            return torch.stack(leaves)
        texts.update(leaf for leaf in leaves if isinstance(leaf, str))
        return leaves

    args, kwargs = map_leaves(join, *[(request.args, request.kwargs) for request in requests])
    return RpcDeferredReturn(requests, partial(split_dynamic, texts)), args, kwargs
