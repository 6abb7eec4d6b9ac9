"""Another peer's functions, as attributes."""

from oxcart import _core


class Remote:
    """`remote.act(x)` calls, `remote.act.submit(x)` gives a Future, and `.all(x)` one per match.

    `remote["any name"]` reaches a function whatever its name. It has no public members of its
    own, so that none hides a function.
    """

    __iter__ = None  # Or `__getitem__` would make it look like a sequence.

    def __init__(
        self, peer: _core.Peer, to: str, timeout: float | None, priority: int = 0, retries: int = 0
    ) -> None:
        self._peer = peer
        self._to = to
        self._timeout = timeout
        self._options = timeout, priority, retries

    def __getitem__(self, name: str) -> _core.RemoteFunction:
        return _core.RemoteFunction(self._peer, self._to, name, *self._options)

    def __getattr__(self, name: str) -> _core.RemoteFunction:
        if name.startswith("_"):
            raise AttributeError(f"{name}; a function of that name would be remote[{name!r}]")
        function = vars(self)[name] = self[name]
        return function

    def __repr__(self) -> str:
        return f"<oxcart.Remote {self._to!r}>"
