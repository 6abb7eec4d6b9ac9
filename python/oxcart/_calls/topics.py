"""Subscription. `Peer.publish` is the other end."""

from typing import Any, Self

from oxcart import _checks, _core


class Subscription:
    """The newest value of a topic. Any thread may use it. It closes when it is dropped.

    Each call gives a tree of the caller's own, whose memory is shared until it is written to.
    """

    def __init__(self, peer: _core.Peer, publisher: str, topic: str) -> None:
        self._peer = peer  # Keeps it open.
        self._core = _core.Subscription(peer, publisher, topic)
        self._source = f"{topic!r} on {publisher!r}"

    def latest(self) -> tuple[int, Any] | None:
        """The version and the tree, or None if none has come yet.

        It waits only if it has skipped values while nobody read, and then for a second at most.
        """
        return self._core.latest(self._peer)

    def wait(self, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Like `latest`, once the version is above `newer_than` or the publisher is a new one."""
        return self._core.wait(
            self._peer,
            _checks.integer("newer_than", newer_than, -1),
            None if timeout is None else _checks.seconds("timeout", timeout),
        )

    def close(self) -> None:
        """Stops following. The last value stays."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<oxcart.Subscription to {self._source}>"
