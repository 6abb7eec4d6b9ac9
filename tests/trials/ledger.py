"""A record of numbered calls that survives SIGKILL, and the audit of it.

All times are time.monotonic(), which the processes of one machine share.
"""

import json
import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

# Seconds past its deadline that a call may take to end, on a loaded machine.
SLACK = 1.0
VERDICTS = ("lost", "repeated", "hung", "corrupted", "reordered", "denied a run", "failed unduly")


class Pen:
    """Writes to a file of this process's own, so a kill can tear only its last line."""

    def __init__(self, directory):
        path = Path(directory, f"{os.getpid()}.ledger")
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, kind, number, **fields):
        os.write(self._fd, json.dumps([kind, number, fields]).encode() + b"\n")


@dataclass
class Call:
    caller: str
    to: str
    ordered: bool  # It must not start after a later one of its caller to the same name.
    hurried: bool  # Its deadline is so near that any fault may make it miss that.
    began: float
    deadline: float
    ended: float | None = None
    outcome: str | None = None  # "ok", "wrong" or an error's class.
    may_have_run: bool = True
    message: str = ""


@dataclass
class Fault:
    kind: str
    victim: str
    start: float
    end: float = math.inf


class Ledger:
    def __init__(self):
        self.calls = {}
        self.starts = []  # Of handlers: (time, number, whether the payload was intact).
        # "kill" and "freeze" stop the victim's own code. In an "outage" its calls may fail.
        self.faults = []
        self._offsets = Counter()

    def read(self, directory):
        """Takes in what has been written since the last time."""
        for path in Path(directory).glob("*.ledger"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                for line in file:
                    if line.endswith(b"\n"):
                        self._offsets[path] += len(line)
                        self._enter(*json.loads(line))

    def _enter(self, kind, number, fields):
        if kind == "begin":
            self.calls[number] = Call(**fields)
        elif kind == "end":
            vars(self.calls[number]).update(fields)
        else:
            self.starts.append((fields["at"], number, fields["intact"]))

    def answered_since(self, time):
        """The (caller, name) pairs that have had a result for a call begun after `time`."""
        calls = self.calls.values()
        return {
            (call.caller, call.to) for call in calls if call.began > time and call.outcome == "ok"
        }

    def audit(self):
        """For each of VERDICTS, the numbers of the calls that earn it."""
        found = {verdict: [] for verdict in VERDICTS}
        runs = Counter(number for _, number, _ in self.starts)
        damaged = {number for _, number, intact in self.starts if not intact}
        found["corrupted"] += sorted(runs.keys() - self.calls.keys())
        found["reordered"] += self._reordered()
        for number, call in self.calls.items():
            earned = {
                "lost": self._is_lost(call) or (call.outcome == "ok" and not runs[number]),
                "repeated": runs[number] > 1,
                "hung": call.ended is not None and call.ended > self._due(call),
                "corrupted": call.outcome == "wrong" or number in damaged,
                "denied a run": not call.may_have_run and runs[number],
                "failed unduly": call.outcome not in (None, "ok", "wrong")
                and not self._may_fail(call),
            }
            for verdict in filter(earned.get, earned):
                found[verdict].append(number)
        return found

    def _faults(self, kind, victim):
        return [fault for fault in self.faults if (fault.kind, fault.victim) == (kind, victim)]

    def _due(self, call):
        due = call.deadline + SLACK
        for freeze in self._faults("freeze", call.caller):
            if freeze.start < due and freeze.end > call.began:
                due = max(due, freeze.end + SLACK)
        return due

    def _is_lost(self, call):
        kills = self._faults("kill", call.caller)
        return call.ended is None and not any(
            call.began < kill.end and kill.start < self._due(call) for kill in kills
        )

    def _may_fail(self, call):
        if call.outcome not in ("Timeout", "PeerLost"):
            return False
        return (call.hurried and call.outcome == "Timeout") or any(
            fault.kind == "outage"
            and (fault.victim == call.caller or fnmatchcase(fault.victim, call.to))
            and fault.start < call.ended
            and call.began < fault.end
            for fault in self.faults
        )

    def _reordered(self):
        latest = defaultdict(float)
        for _, number, _ in sorted(self.starts):
            call = self.calls.get(number)
            if call and call.ordered:
                if call.began < latest[call.caller, call.to]:
                    yield number
                latest[call.caller, call.to] = call.began
