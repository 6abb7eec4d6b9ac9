"""Subscription. `Peer.publish` is the other end."""

import threading
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from oxcart import _checks, _core
from oxcart._optional import extra

if TYPE_CHECKING:
    from torch.nn import Module


class Subscription:
    """The newest value of a topic. Any thread may use it. It closes when it is dropped.

    Each call gives a tree of the caller's own, whose memory is shared until it is written to.
    """

    def __init__(self, peer: _core.Peer, publisher: str, topic: str) -> None:
        self._peer = peer  # Keeps it open.
        self._core = _core.Subscription(peer, publisher, topic)
        self._source = f"{topic!r} on {publisher!r}"
        # For each module, how many values had come when it was loaded, and the version.
        self._loaded: WeakKeyDictionary[Module, tuple[int, int]] = WeakKeyDictionary()
        self._loading = threading.Lock()

    def latest(self) -> tuple[int, Any] | None:
        """The version and the tree, or None if none has come yet. It never waits."""
        return self._core.latest(self._peer)

    def wait(self, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Like `latest`, once the version is above `newer_than` or the publisher is a new one."""
        return self._core.wait(
            self._peer,
            _checks.integer("newer_than", newer_than, -1),
            None if timeout is None else _checks.seconds("timeout", timeout),
        )

    def load_into(
        self, module: "Module", *, newer_than: int | None = None, timeout: float | None = None
    ) -> int | None:
        """Copies the newest value, a state dict, into the module's tensors. Returns its version.

        It changes nothing if keys or shapes differ, and copies nothing if the module has that
        value from an earlier call. With `newer_than` it waits as `wait` does, and with `timeout`
        alone it waits for any value. With neither, it returns None if none has come yet.
        """
        with extra("torch"):
            import torch

            from oxcart._calls import state_dicts

        _checks.instance("module", module, torch.nn.Module)
        if newer_than is not None or timeout is not None:
            self.wait(-1 if newer_than is None else newer_than, timeout)
        with self._loading:
            # A version may repeat, so the count of values says what is new.
            count = self._core.count()
            if module in self._loaded and self._loaded[module][0] == count:
                return self._loaded[module][1]
            if (value := self.latest()) is None:
                return None
            version, state = value
            state_dicts.load(module, state, f"version {version} of {self._source}")
            self._loaded[module] = count, version
            return version

    def close(self) -> None:
        """Stops following. The last value stays."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<oxcart.Subscription to {self._source}>"
