"""A record of numbered calls, sessions and streams that survives SIGKILL, and the audit of it.

All times are time.monotonic(), which the processes of one machine share.
"""

import json
import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

# Seconds past its deadline that a call may take to end, on a loaded machine.
SLACK = 1.0
VERDICTS = (
    *("lost", "repeated", "hung", "corrupted", "reordered", "denied a run", "failed unduly"),
    *("unlike a serial replay", "with wrong items", "never closed", "closed twice"),
)
INITIAL = 7


def mix(state, value):
    """A session's next state, which is also its result. It depends on the order of the values."""
    return (31 * state + value) % 1_000_003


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
    ordered: bool  # It must not start after a later one of its caller to the same name, or session.
    hurried: bool  # Its deadline is so near that any fault may make it miss that.
    began: float
    deadline: float
    ended: float | None = None
    outcome: str | None = None  # "ok", "wrong", an error's class, or "closed" by a reader.
    may_have_run: bool = True
    message: str = ""
    verb: str = "call"  # Or "open", "reset" or "stream".
    session: str | None = None  # The number of its "open".
    value: int | None = None  # For `mix`, and what came of it.
    result: int | None = None
    limit: int | None = None  # A stream is to give range(limit).
    items: list[int] = field(default_factory=list, repr=False)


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
        self.servers = {}  # For each call of a session or a stream that started: (name, time).
        self.closes = Counter()  # Runs of `on_close` or `finally`, by "open" or "stream".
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
        elif kind in ("wait", "end"):  # Each wait for an item has a deadline of its own.
            vars(self.calls[number]).update(fields)
        elif kind == "close":
            self.closes[number] += 1
        else:
            self.starts.append((fields["at"], number, fields["intact"]))
            if "server" in fields:
                self.servers[number] = fields["server"], fields["at"]

    def answered_since(self, time):
        """The (caller, name) pairs that have had a result for a call begun after `time`."""
        return {
            (call.caller, call.to)
            for call in self.calls.values()
            if call.began > time and (call.verb, call.session, call.outcome) == ("call", None, "ok")
        }

    def held(self):
        """The sessions and streams that a handler has seen, on servers that have lived since."""
        kills = {fault.victim: fault.end for fault in self.faults if fault.kind == "kill"}
        return {
            self.calls[number].session or number
            for number, (server, time) in self.servers.items()
            if number in self.calls and time > kills.get(server, -math.inf)
        }

    def audit(self):
        """For each of VERDICTS, the numbers of the calls that earn it."""
        found = {verdict: [] for verdict in VERDICTS}
        runs = Counter(number for _, number, _ in self.starts)
        damaged = {number for _, number, intact in self.starts if not intact}
        found["corrupted"] += sorted(runs.keys() - self.calls.keys())
        found["reordered"] += self._reordered()
        found["unlike a serial replay"] += self._unlike_a_replay()
        found["never closed"] += sorted(self.held() - self.closes.keys())
        found["closed twice"] += [
            number for number, count in self.closes.items() if count > (number in self.calls)
        ]
        for number, call in self.calls.items():
            has_result = call.outcome == "ok" and call.verb in ("call", "stream")
            earned = {
                "lost": self._is_lost(call) or (has_result and not runs[number]),
                "repeated": runs[number] > 1,
                "hung": call.ended is not None and call.ended > self._due(call),
                "corrupted": call.outcome == "wrong" or number in damaged,
                "denied a run": not call.may_have_run and runs[number],
                "failed unduly": call.outcome not in (None, "ok", "wrong", "closed")
                and not self._may_fail(call),
                "with wrong items": call.verb == "stream"
                and call.items != list(range(call.limit if has_result else len(call.items))),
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
        if call.outcome not in ("Timeout", "SessionLost" if call.session else "PeerLost"):
            return False
        began = self.calls[call.session].began if call.session else call.began
        return (call.hurried and call.outcome != "PeerLost") or any(
            fault.kind == "outage"
            and (fault.victim == call.caller or fnmatchcase(fault.victim, call.to))
            and fault.start < call.ended
            and began < fault.end
            for fault in self.faults
        )

    def _reordered(self):
        latest = defaultdict(float)
        for _, number, _ in sorted(self.starts):
            call = self.calls.get(number)
            if call and call.ordered:
                if call.began < latest[call.caller, call.to, call.session]:
                    yield number
                latest[call.caller, call.to, call.session] = call.began

    def _unlike_a_replay(self):
        """A caller must be able to count on every call but those that are said not to have run."""
        states = defaultdict(lambda: INITIAL)
        for number, call in self.calls.items():  # Those of one caller are in the order sent.
            if call.session and call.may_have_run:
                state = INITIAL if call.verb == "reset" else mix(states[call.session], call.value)
                states[call.session] = state
                if (call.verb, call.outcome) == ("call", "ok") and call.result != state:
                    yield number
