"""The handle that answers a call, or each call of a batch."""

from collections.abc import Callable
from typing import Any, TypeAlias

from oxcart import _checks
from oxcart.moolib._requests import Request

# Takes a batch's result and its number of calls, and gives each call's part.
Split: TypeAlias = Callable[[Any, int], list[Any]]


class RpcDeferredReturn:
    """Answers once, at any time and from any thread. Dropping it unanswered fails the callers."""

    def __init__(self, requests: list[Request], split: Split | None = None) -> None:
        self._requests, self._split = requests, split

    def __call__(self, value: object, /) -> None:
        """If `value` cannot be split or pickled, this raises and the callers fail."""
        requests, self._requests = self._requests, []
        if not requests:
            raise RuntimeError("this call has been answered already")
        try:
            parts = self._split(value, len(requests)) if self._split else [value]
            for request, part in zip(requests, parts, strict=True):
                request.answer(part)
        except Exception as error:
            for request in requests:
                request.fail(error)
            raise

    def fail(self, error: BaseException, /) -> None:
        """Gives the callers a RuntimeError that describes `error`, unless they have an answer."""
        _checks.instance("error", error, BaseException)
        requests, self._requests = self._requests, []
        for request in requests:
            request.fail(error)


Work: TypeAlias = tuple[RpcDeferredReturn, tuple[Any, ...], dict[str, Any]]


def alone(request: Request) -> Work:
    return RpcDeferredReturn([request]), request.args, request.kwargs
