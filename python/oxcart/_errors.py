"""The errors, and their passage to and from the core."""

import traceback


class Error(RuntimeError):
    """The base of Oxcart's errors.

    `may_have_run` is False only when it is certain that no handler ran, or will run, for the call.
    """

    def __init__(self, message: str = "", *, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run


class RemoteError(Error):
    """The handler raised."""

    def __init__(self, type_name: str, message: str = "", remote_traceback: str = "") -> None:
        super().__init__(may_have_run=True)
        self.args = type_name, message, remote_traceback
        self.type_name = type_name
        self.message = message
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        summary = f"{self.type_name}: {self.message}" if self.message else self.type_name
        if not self.remote_traceback:
            return summary
        return f"{summary}\n\nIn the other peer:\n{self.remote_traceback.rstrip()}"


class Timeout(Error, TimeoutError):
    """A deadline passed."""


class PeerLost(Error):
    """The other peer went away with this call in flight. Only `retries` may run it twice."""


class NoSuchFunction(Error):
    """The peer has no function of that name."""


class Overloaded(Error):
    """The call met max_queued or max_sessions, or flow control held it back until its deadline."""


class Cancelled(Error):
    """The call was cancelled, or the peer that made it was closed."""


class AuthError(Error):
    """Every address that was dialled has refused authentication."""


class EncodeError(Error):
    """Something cannot travel as a tree, or cannot be rebuilt from one."""


class BatchError(Error, ValueError):
    """Items do not fit together in a batch, or a result cannot be split or joined."""


class GroupChanged(Error):
    """A group's membership changed under a reduction, which may be tried again."""


class SessionLost(Error):
    """A session's state is gone, or is unknown until it is reset."""


class EnvError(Error):
    """The env `index` of a pool raised, or its worker died."""

    def __init__(self, message: str = "", *, index: int = 0) -> None:
        super().__init__(message, may_have_run=True)
        self.index = index


class EnvTimeout(EnvError, Timeout):
    """The env `index` of a pool was stuck for `step_timeout`."""


def make_error(name: str, message: str, may_have_run: bool, type_name: str, trace: str) -> Error:
    """`name` is that of a class in this module."""
    if name == RemoteError.__name__:
        return RemoteError(type_name, message, trace)
    error: Error = globals()[name](message, may_have_run=may_have_run)
    return error


def describe_error(error: BaseException) -> tuple[str, str, str]:
    """The arguments of the RemoteError that stands for `error`."""
    report = traceback.TracebackException.from_exception(error)  # It survives a failing __str__.
    trace = "".join(report.format()) if error.__traceback__ else ""
    return type(error).__name__, str(report).replace("\0", "\\0"), trace.replace("\0", "\\0")
