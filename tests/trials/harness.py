"""What the trials share: child processes that cannot outlive them, and a verdict.

A trial's main process imports torch once and only forks. It makes no peer and starts no thread.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import resource
import secrets
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "python"))
from support import processes as proc  # noqa: F401 (for the trials)

KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 60.0
TOKEN = secrets.token_hex()
TRANSPORTS = {"shm": "auto", "tcp": "tcp"}  # The option that gives each, within a host.

_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")
_LIBC = ctypes.CDLL(None, use_errno=True)
_children = set()
_failures = _FORK.RawValue("i")  # Children may check, too.


class Failure(Exception):
    """The trial cannot go on."""


def libc(function, *args):
    if getattr(_LIBC, function)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


class Child:
    """Runs `fn(parent, *args)` in another process; `parent` is its end of a two-way pipe."""

    def __init__(self, fn, *args):
        self._name = fn.__name__
        self._pipe, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=_enter, args=(fn, theirs, args))
        self._process.start()
        self.pid = self._process.pid
        _children.add(self)
        theirs.close()

    def send(self, message):
        self._pipe.send(message)

    def receive(self, timeout=PATIENCE):
        """Returns what the child sends next, or at last what `fn` returns."""
        if not self._pipe.poll(timeout):
            raise Failure(f"{self._name} has been silent for {timeout:g} s")
        try:
            message = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(PATIENCE)
            raise Failure(f"{self._name} ended with code {self._process.exitcode}") from None
        if isinstance(message, Failure):
            raise message
        return message

    def ask(self, message=None, timeout=PATIENCE):
        self.send(message)
        return self.receive(timeout)

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """Returns the exit code."""
        self._process.kill()
        self._process.join()
        self._pipe.close()
        _children.discard(self)
        return self._process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def _enter(fn, parent, args):
    libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends them all.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        parent.send(fn(parent, *args))
    except BaseException:
        parent.send(Failure(f"in {fn.__name__}: {traceback.format_exc()}"))


def wait_for(what, condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds:g} s for {what}")
        time.sleep(0.02)


def check(holds, claim):
    """Prints a claim and whether it holds. The trial goes on, and fails at its end."""
    print(f"  {'ok  ' if holds else 'FAIL'}  {claim}")
    _failures.value += not holds


def run(trial, seconds):
    """Runs `trial()` for at most `seconds`, ends every child, and exits with the verdict."""

    def give_up(number, _):
        sys.exit(f"\nFAILED: not done in {seconds:g} s" if number == signal.SIGALRM else 130)

    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, give_up)
    signal.alarm(int(seconds))
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("oxcart").addHandler(logging.NullHandler())  # Lost links are expected.
    os.environ.pop("OXCART_TOKEN", None)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    torch.set_num_threads(1)
    gc.freeze()  # Spares each child from collecting, and so copying, torch's modules.
    try:
        trial()
    except Failure as failure:
        check(False, str(failure))
    finally:
        for child in list(_children):
            child.kill()
    print(f"FAILED: {_failures.value} of the checks" if _failures.value else "PASSED")
    sys.exit(bool(_failures.value))
