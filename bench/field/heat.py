"""One system's turn in one round, in processes that are all gone afterwards."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from multiprocessing.connection import Connection
from pathlib import Path

from bench.field import environments
from bench.field.roster import System

_ATTEMPTS = 2  # A system that hangs as it starts must not cost a time limit for each workload.
_PR_SET_CHILD_SUBREAPER = 36

# The seconds of one operation, or why there is no figure.
Outcome = float | str


@dataclass(frozen=True)
class Terms:
    budget: float
    limit: int  # The seconds that a workload may take, with whatever it must start first.
    learn_limit: int  # The seconds that `learn` may train, on top of that.
    seed: int = 0


def run(system: System, workloads: list[str], terms: Terms) -> dict[str, Outcome]:
    # Processes that leave the heat's group, as Ray's do, become this one's children when orphaned.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # `actors` forks its callers, which is safe only until this heat has a client.
    order = sorted(workloads, key=lambda workload: workload != "actors")
    outcomes: list[Outcome] = []
    for _ in range(_ATTEMPTS):
        if left := order[len(outcomes) :]:
            outcomes += _attempt(system, left, terms)
    return dict(zip_longest(order, outcomes, fillvalue="not tried after repeated failures"))


def _attempt(system: System, workloads: list[str], terms: Terms) -> list[Outcome]:
    """Stops at a workload that hangs or crashes."""
    outcomes: list[Outcome] = []
    bystanders = _children()
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        if (pid := os.fork()) == 0:
            try:
                _set_apart(log)
                if system.environment:
                    _move_to(system.environment, (system, workloads, terms), theirs)
                _measure(system, workloads, terms, theirs)
            finally:
                os._exit(1)
        theirs.close()
        try:
            for workload in workloads:
                limit = terms.limit + (terms.learn_limit if workload == "learn" else 0)
                outcomes.append(_receive(ours, pid, limit))
        except (TimeoutError, ChildProcessError) as error:
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
            outcomes.append("; last output: ".join([str(error), *last_words]))
        finally:
            _end_all(pid, bystanders)
    return outcomes


def _set_apart(log: Path) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = str(log.parent)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _move_to(environment: str, arguments: object, results: Connection) -> None:
    """Replaces this process with that environment's Python, which goes on in `_resume`."""
    python = str(environments.python(environment))
    os.set_inheritable(results.fileno(), True)
    program = f"from {__name__} import _resume; _resume()"
    os.execv(python, [python, "-c", program, pickle.dumps(arguments).hex(), str(results.fileno())])


def _resume() -> None:
    system, workloads, terms = pickle.loads(bytes.fromhex(sys.argv[1]))
    _measure(system, workloads, terms, Connection(int(sys.argv[2])))


def _measure(system: System, workloads: list[str], terms: Terms, results: Connection) -> None:
    import torch  # Only now, since its threads would have kept the race out of its namespace.

    runner = None
    for workload in workloads:
        try:
            runner = runner or system.start()
            torch.manual_seed(terms.seed)
            budget = terms.learn_limit if workload == "learn" else terms.budget
            results.send(runner(workload, budget))
        except Exception as error:
            results.send(describe(error))
    signal.pause()


def describe(error: Exception) -> str:
    if isinstance(error, AssertionError) and not error.args:
        return f"failed: {traceback.extract_tb(error.__traceback__)[-1].line}"
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _receive(results: Connection, pid: int, limit: int) -> Outcome:
    # The heat's children hold the pipe open, so its death shows no end of file.
    for _ in range(limit):
        if results.poll(1):
            with suppress(EOFError):
                outcome: Outcome = results.recv()
                return outcome
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            how = "with status" if end.si_code == os.CLD_EXITED else "by signal"
            raise ChildProcessError(f"its process ended {how} {end.si_status}")
    raise TimeoutError(f"no figure within {limit} s")


def _children() -> set[int]:
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            _state, parent, *_ = stat.read_text().rpartition(")")[2].split()
            if int(parent) == os.getpid():
                found.add(int(stat.parent.name))
    return found


def _end_all(group: int, bystanders: set[int]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    while children := _children() - bystanders:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
