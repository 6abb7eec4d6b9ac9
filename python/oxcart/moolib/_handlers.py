"""Runs a program's function on the pool of threads."""

import threading
import traceback
from collections.abc import Callable
from functools import partial

from oxcart.moolib import _log, _threads
from oxcart.moolib._endpoint import Endpoint
from oxcart.moolib._replies import Work
from oxcart.moolib._requests import MoolibUndefined


class Handler:
    """A deferred function takes the reply handle first. Any other returns its reply."""

    def __init__(
        self, endpoint: Endpoint, name: str, function: Callable[..., object], is_deferred: bool
    ) -> None:
        self._endpoint, self._name = endpoint, name
        self._function, self._is_deferred = function, is_deferred
        self._changed = threading.Condition()
        self._running: set[int] = set()  # Threads.
        self._is_retired = False

    def start(self, work: Work) -> None:
        _threads.submit(partial(self._run, work))

    def retire(self) -> None:
        """Starts no more runs, and waits for those of other threads."""
        with self._changed:
            self._is_retired = True
            self._changed.wait_for(lambda: self._running <= {threading.get_ident()})

    def _run(self, work: Work) -> None:
        reply, args, kwargs = work
        with self._changed:
            if self._is_retired or self._endpoint.is_closed:
                reply.fail(MoolibUndefined())
                return
            self._running.add(threading.get_ident())
        try:
            if self._is_deferred:
                self._function(reply, *args, **kwargs)
            else:
                reply(self._function(*args, **kwargs))
        except BaseException as error:
            if not self._endpoint.is_closed:
                _log.error(
                    f"the function {self._name!r} raised:\n{traceback.format_exc().rstrip()}"
                )
            reply.fail(error)
        finally:
            with self._changed:
                self._running.remove(threading.get_ident())
                self._changed.notify_all()
