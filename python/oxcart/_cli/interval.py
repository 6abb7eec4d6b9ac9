"""What a peer did between two samples of its statistics."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from oxcart._cli.probe import Stats

K = TypeVar("K")

# How an outgoing call can end.
OUTCOMES = "succeeded", "failed", "timed_out", "cancelled", "lost", "refused"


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
        """Those of its "links", "functions" or "outgoing"."""
        parts = {}
        for name, now in self.now.get(key, {}).items():
            before = self.before.get(key, {}).get(name, {})
            parts[name] = Interval({} if _has_restarted(before, now) else before, now, self.seconds)
        return parts

    def rate(self, key: str) -> float:
        gain: int = max(self.now.get(key, 0) - self.before.get(key, 0), 0)
        return gain / self.seconds if self.seconds > 0 else 0.0

    def closed_by(self) -> Counter[str]:
        return _gain(self.before.get("closed_by", {}), self.now["closed_by"])

    def batch_sizes(self) -> Counter[int]:
        return _gain(self.before.get("batch_sizes", {}), self.now["batch_sizes"])

    def seconds_within(self, key: str, percent: float) -> float | None:
        """A percentile of a time such as "run_seconds", or None if nothing was timed."""
        before = dict(self.before[key]["histogram"]) if self.before else {}
        gain: Counter[float] = _gain(before, dict(self.now[key]["histogram"]))
        return min(percentile(gain, percent), self.now[key]["max"]) if gain else None


def percentile(counts: Mapping[int, int] | Mapping[float, int], percent: float) -> float:
    left = max(math.ceil(sum(counts.values()) * percent / 100), 1)
    for value, count in sorted(counts.items()):
        left -= count
        if left <= 0:
            return value
    raise ValueError("there is no percentile of nothing")


def _gain(before: Mapping[K, int], now: Mapping[K, int]) -> Counter[K]:
    return Counter(now) - Counter(before)


def _has_restarted(before: Stats, now: Stats) -> bool:
    rising = "uptime_seconds", "calls", "calls_sent", "calls_received"
    return any(now[key] < before[key] for key in rising if key in before)
