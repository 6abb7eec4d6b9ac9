"""What a peer did between two samples of its statistics, and what several did together."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from oxcart._cli.probe import Stats

K = TypeVar("K")

# How an outgoing call can end.
OUTCOMES = "succeeded", "failed", "timed_out", "cancelled", "lost", "refused"
_TABLES = {"links", "functions", "outgoing", "topics"}


@dataclass(frozen=True)
class Interval:
    """Of a peer, a link or a function. With no `before`, it starts at that one's beginning."""

    before: Stats
    now: Stats
    seconds: float

    @classmethod
    def of_peer(cls, before: Stats, now: Stats) -> "Interval":
        if not before or before["name"] != now["name"] or _has_restarted(before, now):
            before = {}
        return cls(before, now, now["uptime_seconds"] - before.get("uptime_seconds", 0))

    def parts(self, key: str) -> dict[str, "Interval"]:
        """Those of its "links", "functions", "outgoing" or "topics"."""
        parts = {}
        for name, now in self.now.get(key, {}).items():
            before = self.before.get(key, {}).get(name, {})
            parts[name] = Interval({} if _has_restarted(before, now) else before, now, self.seconds)
        return parts

    def part(self, key: str) -> "Interval":
        return Interval(self.before.get(key, {}), self.now.get(key, {}), self.seconds)

    def rate(self, key: str) -> float:
        gain: int = max(self.now.get(key, 0) - self.before.get(key, 0), 0)
        return gain / self.seconds if self.seconds > 0 else 0.0

    def closed_by(self) -> Counter[str]:
        return _gain(self.before.get("closed_by", {}), self.now["closed_by"])

    def batch_sizes(self) -> Counter[int]:
        return _gain(self.before.get("batch_sizes", {}), self.now["batch_sizes"])

    def seconds_within(self, key: str, percent: float) -> float | None:
        """A percentile of a time such as "run_seconds", or None if nothing was timed."""
        before, now = self.before.get(key, {}), self.now.get(key, {})
        gain: Counter[float] = _gain(*(dict(each.get("histogram", ())) for each in (before, now)))
        return min(percentile(gain, percent), now["max"]) if gain else None


@dataclass(frozen=True)
class Total(Interval):
    """Each term has its own length and restarts, so rates are added and not derived from sums."""

    terms: Collection[Interval]

    @classmethod
    def of(cls, terms: Collection[Interval]) -> "Total":
        before, now = [term.before for term in terms], [term.now for term in terms]
        return cls(_sum(before), _sum(now), math.nan, terms)

    def parts(self, key: str) -> dict[str, Interval]:
        terms: dict[str, list[Interval]] = {}
        for term in self.terms:
            for name, part in term.parts(key).items():
                terms.setdefault(name, []).append(part)
        return {name: Total.of(terms[name]) for name in sorted(terms)}

    def part(self, key: str) -> Interval:
        return Total.of([term.part(key) for term in self.terms])

    def rate(self, key: str) -> float:
        return sum(term.rate(key) for term in self.terms)


def percentile(counts: Mapping[int, int] | Mapping[float, int], percent: float) -> float:
    left = max(math.ceil(sum(counts.values()) * percent / 100), 1)
    for value, count in sorted(counts.items()):
        left -= count
        if left <= 0:
            return value
    raise ValueError("there is no percentile of nothing")


def _sum(terms: Sequence[Stats]) -> Stats:
    """It leaves out texts, and tables by name. Means and percentiles in it are meaningless."""
    total: Stats = {}
    for key in {key for term in terms for key in term} - _TABLES:
        values: list[Any] = [term[key] for term in terms if key in term]
        if key == "histogram":
            total[key] = list(_sum([dict(pairs) for pairs in values]).items())
        elif isinstance(values[0], dict):
            total[key] = _sum(values)
        elif not isinstance(values[0], str):
            total[key] = max(values) if key in ("max", "running_seconds") else sum(values)
    return total


def _gain(before: Mapping[K, int], now: Mapping[K, int]) -> Counter[K]:
    return Counter(now) - Counter(before)


def _has_restarted(before: Stats, now: Stats) -> bool:
    rising = "uptime_seconds", "calls", "calls_sent", "calls_received"
    return any(now[key] < before[key] for key in rising if key in before)
