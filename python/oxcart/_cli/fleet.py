"""The statistics of all the peers that match some globs, as they come and go."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from oxcart._cli.globs import matches
from oxcart._cli.interval import Interval
from oxcart._cli.probe import STATS, Probe
from oxcart._core import DialStep, Future
from oxcart._errors import Error

# A member's neighbours may know the other members, but most of a busy one's are only its callers.
_MOST_NEIGHBOURS = 8
_NEIGHBOURS_ANSWER_IN = 1.0  # Seconds.


@dataclass(frozen=True)
class Sample:
    """Each member is in one of the two, by name."""

    intervals: dict[str, Interval]  # Each lies between that peer's last two answers.
    problems: dict[str, str]  # Why it has not answered.


class Fleet:
    """A peer is a member if the probe or a hub is linked to it, so one that is stuck still shows.

    The hubs are the peer at the probe's address and, if that is a member, some of its neighbours.
    """

    def __init__(self, probe: Probe, globs: Sequence[str]) -> None:
        self.globs = [glob.strip() for glob in globs]
        self._probe = probe
        first = probe.stats()
        probe.listen()
        neighbours = [name for name in first["links"] if not self._matches(name)]
        self._hubs = set(neighbours[:_MOST_NEIGHBOURS] if self._matches(first["name"]) else ())
        self._questions: dict[str, Future] = {}
        self._intervals = {first["name"]: Interval.of_peer({}, first)}
        self._problems: dict[str, str] = {}

    def sample(self, patience: float = math.inf) -> Sample:
        """Asks all at once, and waits up to `patience` for those that answered the last time."""
        start = time.monotonic()
        self._take_answers()
        asked = set(self._questions)
        self._problems = dict.fromkeys(asked, "it does not answer") | self._problems
        while True:
            members, hubs = self._members_and_hubs()
            self._keep_only(members | hubs)
            for name in (members | hubs) - asked:
                self._ask(name)
            asked |= members | hubs
            waited = time.monotonic() - start
            awaited = members | hubs if waited < _NEIGHBOURS_ANSWER_IN else members
            if waited >= patience or not awaited & self._questions.keys() - self._problems.keys():
                break
            time.sleep(0.005)
            self._take_answers()
        answered = members & self._intervals.keys() - self._problems.keys()
        return Sample(
            {name: self._intervals[name] for name in sorted(answered)},
            {
                name: self._problems.get(name, "no answer yet")
                for name in sorted(members - answered)
            },
        )

    def lack(self, sample: Sample) -> str:
        """Names a glob that has no match. It is empty if each has one."""
        names = [*sample.intervals, *sample.problems]
        for glob in self.globs:
            if not any(matches(name, glob) for name in names):
                return f"no peer at or linked to {self._probe.address} matches '{glob}'"
        return ""

    def _matches(self, name: str) -> bool:
        return any(matches(name, glob) for glob in self.globs)

    def _members_and_hubs(self) -> tuple[set[str], set[str]]:
        dialling = self._probe.dialling()
        known = {dialling.name} if dialling.step == DialStep.LINKED else set()
        hubs = self._hubs | known
        for hub in hubs & self._intervals.keys() - self._problems.keys():
            known |= self._intervals[hub].now["links"].keys()
        for glob in self.globs:
            known.update(self._probe.peer.members(glob, timeout=0))
        return set(filter(self._matches, known)), hubs

    def _ask(self, name: str) -> None:
        try:
            self._questions[name] = self._probe.peer.submit(name, STATS)
        except (Error, ValueError) as error:  # A name that is not UTF-8 grows when it is escaped.
            self._problems[name] = str(error)

    def _take_answers(self) -> None:
        for name in [name for name, question in self._questions.items() if question.done()]:
            try:
                now = self._probe.without_own_link(self._questions.pop(name).result())
            except Error as error:
                call = f"the call to '{STATS}' on '{name}' "
                self._problems[name] = str(error).replace(call, "it ", 1)
            else:
                before = self._intervals[name].now if name in self._intervals else {}
                self._intervals[name] = Interval.of_peer(before, now)
                self._problems.pop(name, None)

    def _keep_only(self, names: set[str]) -> None:
        for name in self._questions.keys() - names:
            self._questions.pop(name).cancel()
        for known in self._intervals, self._problems:
            for name in known.keys() - names:
                del known[name]
