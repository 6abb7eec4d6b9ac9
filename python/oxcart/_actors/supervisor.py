"""Keeps an actor's replicas running, and tells the peer that calls them how each one ends."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from oxcart import _core
from oxcart._actors.callers import Caller
from oxcart._actors.process import ActorProcess, wait_until_ready
from oxcart._errors import Error, PeerLost, Timeout
from oxcart._exit import start_thread
from oxcart._logs import logger
from oxcart._processes.launchers import Launcher
from oxcart._processes.watcher import when_ended

# Seconds. A replica's first death costs no pause. Nor does one that ends a life in which it has
# answered a call or lasted `_SOUND_AFTER`. Each other death in a row doubles the pause.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_SOUND_AFTER = 10.0

_CALLBACK_THREAD = "oxcart-on-exit"
_CALLBACK_GRACE = 5.0  # Seconds that ending waits for `on_exit`.


@dataclass(frozen=True)
class ProcessInfo:
    """A live replica of an actor. `restarts` counts the times that it has been made again."""

    name: str
    pid: int
    restarts: int


@dataclass(frozen=True)
class Exit:
    """The end of a replica's process. `returncode` is negative for a signal.

    `reason` gives it in words, with the traceback if the constructor raised. If no process could be
    made at all, `pid` and `returncode` are None.
    """

    name: str
    pid: int | None
    returncode: int | None
    will_restart: bool
    reason: str


@dataclass
class _Replica:
    name: str
    process: ActorProcess | None = None
    replacing: threading.Thread | None = None  # The last that was started for it.
    is_live: bool = False  # Its constructor has returned.
    is_listed: bool = False  # And its link has been up.
    is_lost: bool = False  # For good.
    restarts: int = 0
    born: float = 0.0
    answers: int = 0  # In all its earlier lives.
    pause: float = 0.0  # After its next death.


class Supervisor:
    """`group` is the name or the glob by which `caller` reaches the replicas. It is released here.

    No thread waits for a live replica. One is started when it dies, and ends once it is back.
    """

    def __init__(
        self,
        caller: Caller,
        group: str,
        names: list[str],
        restarts: int,
        on_exit: Callable[[Exit], object] | None,
    ) -> None:
        self.peer, self.group = caller, group
        self._restarts, self._on_exit = restarts, on_exit
        self._replicas = [_Replica(name) for name in names]
        self._make: tuple[Launcher, bytes] | None = None  # Kept only for restarts.
        self._ending = threading.Event()
        self._lock = threading.Lock()  # No process starts once `_ending` is set under it.
        self._last_callback: threading.Thread | None = None
        self._parent = os.getpid()
        _running.add(self)

    def start(self, launcher: Launcher, pickle_setup: Callable[[], bytes]) -> None:
        """Returns once every replica is ready. If one fails, none is left."""
        try:
            names = [replica.name for replica in self._replicas]
            _core.supervise(self.peer, self.group, names, self._restarts > 0)
            processes = [self._launch(launcher, replica) for replica in self._replicas]
            setup = pickle_setup()
            for process in processes:
                process.send_setup(setup)
            wait_until_ready(processes)
            self._make = (launcher, setup) if self._restarts else None
            for replica, process in zip(self._replicas, processes, strict=True):
                self._link(replica, process)
            for replica, process in zip(self._replicas, processes, strict=True):
                when_ended(process.child, partial(self._on_death, replica, process))
        except BaseException:
            for replica in self._replicas:
                replica.is_live = False
            self.end()
            raise

    def processes(self) -> list[ProcessInfo]:
        if self._parent != os.getpid():
            raise Error("this actor was inherited over a fork, and belongs to the parent process")
        # A new process may answer a call before the thread that has linked it takes note.
        linked: list[str] = []
        with suppress(Error):  # The actor has ended.
            linked = self.peer.members(self.group, timeout=0)
        with self._lock:
            live = [
                (each, each.process, each.restarts)
                for each in self._replicas
                if each.is_listed or (each.is_live and each.name in linked)
            ]
        return [
            ProcessInfo(replica.name, process.child.pid, restarts)
            for replica, process, restarts in live
            if process and process.child.pid and not process.child.poll()
        ]

    def ask_to_end(self) -> None:
        with self._lock:
            if self._ending.is_set():
                return
            self._ending.set()
        with suppress(Error):  # The peer closes at exit.
            for name in {self.group, *(replica.name for replica in self._replicas)}:
                _core.report_end(self.peer, name, f"the actor {name!r} is closed", False)
        for replica in self._replicas:
            if process := replica.process:
                process.ask_to_end()

    def end(self) -> None:
        try:
            _running.remove(self)
        except KeyError:  # It has ended, or this is a fork, which must not end it.
            return
        try:
            self.ask_to_end()
            for replica in self._replicas:
                if (process := replica.process) and replica.is_live:
                    process.end()
        finally:
            for replica in self._replicas:
                process, replica.process = replica.process, None
                if process:
                    process.child.kill()
            for replica in self._replicas:  # It may be reporting a death, and no longer blocks.
                if replica.replacing:
                    replica.replacing.join()
            self._make = None
            self.peer.release(self.group)
        # The program may be ending because of that death.
        if self._last_callback and threading.current_thread().name != _CALLBACK_THREAD:
            self._last_callback.join(_CALLBACK_GRACE)

    def _launch(self, launcher: Launcher, replica: _Replica) -> ActorProcess:
        with self._lock:
            if self._ending.is_set():
                raise PeerLost("the actor is closed")
            replica.process = ActorProcess(launcher, replica.name)
            return replica.process

    def _link(self, replica: _Replica, process: ActorProcess) -> None:
        assert process.address is not None
        replica.born, replica.is_live = time.monotonic(), True
        _core.report_start(self.peer, replica.name, process.address)
        # So that `all` finds it. It may have died or closed its peer, and then calls will tell.
        deadline = replica.born + min(self.peer._timeout(), _SOUND_AFTER)
        while time.monotonic() < deadline and not process.child.poll():
            with suppress(Timeout):
                self.peer.members(replica.name, at_least=1, timeout=0.01)
                break
        replica.is_listed = True

    def _on_death(self, replica: _Replica, process: ActorProcess) -> None:
        reason = f"the actor {replica.name!r} {process.child.wait()}"
        try:
            with self._lock:
                if not self._ending.is_set():
                    replace = partial(self._replace, replica, process, reason)
                    replica.replacing = start_thread("oxcart-restart", replace)
        except RuntimeError as error:  # Its calls must end even so.
            self._report(replica, process, f"{reason}, and is not made again: {error}", False)

    def _replace(self, replica: _Replica, process: ActorProcess | None, reason: str) -> None:
        try:
            while self._report(replica, process, reason, replica.restarts < self._restarts):
                process = None
                try:
                    process = self._restart(replica)
                    wait_until_ready([process])
                    self._link(replica, process)
                    when_ended(process.child, partial(self._on_death, replica, process))
                    return
                except (RuntimeError, OSError) as error:
                    if self._ending.is_set():
                        return
                    reason = f"the actor {replica.name!r} could not be made again: {error}"
                    if process:
                        process.child.kill()
        except Error:
            if not self._ending.is_set():
                raise

    def _restart(self, replica: _Replica) -> ActorProcess:
        replica.restarts += 1
        if not (make := self._make):
            raise PeerLost("the actor is closed")
        process = self._launch(make[0], replica)
        process.send_setup(make[1])
        return process

    def _report(
        self, replica: _Replica, process: ActorProcess | None, reason: str, will_restart: bool
    ) -> bool:
        """Returns whether to restart it, once it is time to."""
        reason = reason.encode(errors="backslashreplace").decode()
        has_lasted = replica.is_live and time.monotonic() - replica.born >= _SOUND_AFTER
        replica.is_live = replica.is_listed = False
        answers = _core.report_exit(self.peer, replica.name, reason)
        pause = 0.0 if has_lasted or answers > replica.answers else replica.pause
        replica.answers = answers
        replica.pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)

        pid, returncode = (process.child.pid, process.child.returncode) if process else (None, None)
        # There may be no call that reports it.
        level = logging.INFO if returncode == 0 and not pause else logging.WARNING
        if will_restart:
            when = f"in {pause:g} s" if pause else "now"
            logger.log(level, "restarting %s, since %s", when, reason)
        else:
            logger.log(level, "%s", reason)
            self._give_up(replica, reason)
        if self._on_exit:
            self._call_back(Exit(replica.name, pid, returncode, will_restart, reason))
        return will_restart and not self._ending.wait(pause)

    def _give_up(self, replica: _Replica, reason: str) -> None:
        _core.report_end(self.peer, replica.name, reason, True)
        replica.is_lost, replica.process = True, None
        if all(each.is_lost for each in self._replicas):
            _core.report_end(self.peer, self.group, reason, True)
            self._make = None

    def _call_back(self, event: Exit) -> None:
        """In order, and on a thread of its own, since it may call the replica that is to come."""

        def run(previous: threading.Thread | None) -> None:
            if previous:
                previous.join()
            try:
                assert self._on_exit is not None
                self._on_exit(event)
            except Exception:
                logger.exception("on_exit raised for %r", event.name)

        with self._lock:
            self._last_callback = start_thread(_CALLBACK_THREAD, partial(run, self._last_callback))


_running: set[Supervisor] = set()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _end_all() -> None:
    supervisors = list(_running)
    for supervisor in supervisors:
        supervisor.ask_to_end()
    for supervisor in supervisors:
        supervisor.end()
