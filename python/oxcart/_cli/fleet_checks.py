"""What `oxcart doctor` finds wrong in a fleet, or different between its members."""

from collections.abc import Collection, Iterator, Sequence
from statistics import median_low

from oxcart._cli import text
from oxcart._cli.findings import Finding
from oxcart._cli.fleet import Fleet
from oxcart._cli.probe import Probe, Stats
from oxcart._errors import Error

_MOST_NAMED = 5
_ENOUGH_CALLS = 10  # To judge a peer by.
_MANY_ERRORS = 0.1  # As a share of calls.
_SLOWER_BY = 3
_SLOW_FROM = 0.001  # Seconds. Shorter runs differ by chance.
_STUCK_AFTER = 10  # Seconds.


def check_fleet(address: str, globs: Sequence[str], timeout: float) -> Iterator[Finding]:
    try:
        with Probe("doctor", address, timeout, "tcp") as probe:
            fleet = Fleet(probe, globs)
            sample = fleet.sample()
    except (Error, ValueError) as error:
        yield Finding("FAIL", "fleet", str(error))
        return
    if lack := fleet.lack(sample):
        yield Finding("FAIL", "fleet", lack, "`oxcart top` with no glob lists that peer's links.")
    for name, problem in sample.problems.items():
        advice = "Is it frozen? From another host, it must listen beyond loopback."
        yield Finding("FAIL", "member", f"{_names([name])}: {problem}", advice)
    if peers := {name: interval.now for name, interval in sample.intervals.items()}:
        count = f"{len(peers)} of {len(peers) + len(sample.problems)}"
        yield Finding("ok", "members", f"{count} answer: {_names(peers)}")
        yield from compare(peers)


def compare(peers: dict[str, Stats]) -> Iterator[Finding]:
    """Calls and times are those since each peer started."""
    ages = sorted((stats["uptime_seconds"], name) for name, stats in peers.items())
    youngest, oldest = (f"{text.duration(s)} on {_names([n])}" for s, n in (ages[0], ages[-1]))
    yield Finding("ok", "uptime", f"from {youngest} to {oldest}")
    warnings = []
    if 0 < len(old := [name for name in peers if "topics" not in peers[name]]) < len(peers):
        advice = "Sessions and streams need a later one at both ends."
        warnings.append(Finding("warn", "release", f"the first runs on {_names(old)}", advice))
    for function in sorted({name for stats in peers.values() for name in stats["functions"]}):
        warnings += _check_function(function, peers)
    yield from warnings or [Finding("ok", "functions", "the same on all, and none is in trouble")]


def _check_function(function: str, peers: dict[str, Stats]) -> Iterator[Finding]:
    served = {n: s["functions"][function] for n, s in peers.items() if function in s["functions"]}
    judged = {name: s for name, s in served.items() if s["run_seconds"]["count"] >= _ENOUGH_CALLS}
    usual = median_low([s["run_seconds"]["p50"] for s in judged.values()] or [0])
    slow_from = max(_SLOWER_BY * usual, _SLOW_FROM)
    is_busy = sum(s["calls"] for s in served.values()) >= _ENOUGH_CALLS * len(served)
    troubles = {
        ("missing", "is not defined"): [name for name in peers if name not in served],
        ("stuck", f"has been running for over {_STUCK_AFTER} s"): [
            name for name, s in served.items() if s["running_seconds"] > _STUCK_AFTER
        ],
        ("failing", f"has failed or expired in over {_MANY_ERRORS:.0%} of its calls"): [
            name
            for name, s in served.items()
            if s["errors"] + s.get("expired", 0) > _MANY_ERRORS * max(s["calls"], _ENOUGH_CALLS)
        ],
        ("slow", f"takes over {_SLOWER_BY} times the usual {text.duration(usual)}"): [
            name for name, s in judged.items() if s["run_seconds"]["p50"] > slow_from
        ],
        ("unused", "is busy elsewhere, and has had no call"): [
            name for name, s in served.items() if is_busy and not s["calls"]
        ],
    }
    for (subject, what), names in troubles.items():
        if names:
            yield Finding("warn", subject, f"{_names([function])} {what} on {_names(names)}")


def _names(names: Collection[str]) -> str:
    shown = ", ".join(f"'{text.printable(name)}'" for name in list(names)[:_MOST_NAMED])
    return shown + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
