"""The peers through which a process calls its actors. Actors share one where they can."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from oxcart._batching.options import Limits
from oxcart._calls import tokens
from oxcart._calls.peer import Peer
from oxcart._calls.waiting import CallbackThread

# A peer remembers how each of its actors ended, so it takes no new ones after so many.
_MOST_NAMES = 4096


class Caller(Peer):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self._options = _resolved(options)
        # By each name that has been used. None is used twice, or an old handle would reach it.
        # An actor's callbacks have a thread of their own, since they may wait for another's.
        self._callbacks_by_name: dict[str, CallbackThread] = {}
        self._users = 0

    def release(self, name: str) -> None:
        """The last user closes the peer."""
        self._callbacks_for(name).stop()
        with _lock:
            self._users -= 1
            if self._users:
                return
            _callers.remove(self)
        self.close()

    def _callbacks_for(self, to: str) -> CallbackThread:
        return self._callbacks_by_name.get(to, self._callbacks)

    def _has_room_for(self, names: set[str]) -> bool:
        most = min(_MOST_NAMES, self._options.get("limits", Limits()).max_connections)
        used = self._callbacks_by_name.keys()
        return used.isdisjoint(names) and len(used) + len(names) <= most


_callers: list[Caller] = []
_lock = threading.Lock()


def _resolved(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, "token": tokens.resolve(options.get("token"))}


def acquire_caller(options: Mapping[str, Any], names: set[str]) -> Caller:
    """`names` are those of one actor."""
    wanted = _resolved(options)
    with _lock:
        alike = (each for each in _callers if each._options == wanted)
        caller = next((each for each in alike if each._has_room_for(names)), None)
        if caller is None:
            caller = Caller(options)
            _callers.append(caller)
        caller._callbacks_by_name |= dict.fromkeys(names, CallbackThread())
        caller._users += 1
        return caller


def _forget() -> None:
    global _lock
    _callers.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)
