"""Medians over the rounds, as data and as a table."""

import os
import platform
from collections.abc import Sequence
from statistics import median
from typing import Any

from bench.field.heat import Outcome, Terms
from bench.field.roster import COLLECTING, STREAMS, SYSTEMS, TRAINING, WORKLOADS
from bench.workloads import BULK_BYTES

# For each system and workload, an outcome of each round up to the first that failed.
Results = dict[str, dict[str, list[Outcome]]]

_UNITS = {"noop": "us", "step": "us", "bulk": "GB/s", "envs": "us", "restart": "ms", "learn": "s"}
_UNITS |= dict.fromkeys(STREAMS, "items/s") | dict.fromkeys(COLLECTING, "steps/s")
_BASES = {"envs": "gym-sync", "restart": "ray", "learn": "sb3"} | dict.fromkeys(COLLECTING, "loop")
_LIMITS = {"oxcart": "memcpy", "oxcart-tcp": "raw-tcp"}
_STREAMING_RIVALS = ["ray-serve", "litserve"]


def _unit(workload: str) -> str:
    return _UNITS.get(workload, "calls/s")


def _base(workload: str) -> str:
    return _BASES.get(workload, "zmq")


def _figure(workload: str, seconds: float) -> float:
    in_units = {
        "s": seconds,
        "ms": 1e3 * seconds,
        "us": 1e6 * seconds,
        "GB/s": BULK_BYTES / 1e9 / seconds,
    }
    return in_units.get(_unit(workload), 1 / seconds)


def _seconds(results: Results, name: str, workload: str) -> list[float]:
    """Empty if any round failed."""
    outcomes = results.get(name, {}).get(workload, [])
    seconds = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    return seconds if seconds == outcomes else []


def _entry(results: Results, name: str, workload: str) -> dict[str, Any]:
    if not (seconds := _seconds(results, name, workload)):
        return {"error": results[name][workload][-1]}
    bases = [_base(workload)]
    if workload == "bulk" and name in _LIMITS:
        bases.append(_LIMITS[name])
    if workload in STREAMS and SYSTEMS[name].package == "oxcart":
        bases += _STREAMING_RIVALS
    return {
        "figure": _figure(workload, median(seconds)),
        "unit": _unit(workload),
        "seconds": seconds,
        "times_as_fast_as": {
            base: median(b / s for b, s in zip(base_seconds, seconds, strict=True))
            for base in bases
            if (base_seconds := _seconds(results, base, workload))
        },
    }


def summarize(results: Results, rounds: int, terms: Terms) -> dict[str, Any]:
    return {
        "rounds": rounds,
        "budget": terms.budget,
        "learn_limit": terms.learn_limit,
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "systems": {
            name: {
                "package": SYSTEMS[name].package,
                "version": SYSTEMS[name].version(),
                "usage": SYSTEMS[name].usage,
                "workloads": {workload: _entry(results, name, workload) for workload in outcomes},
            }
            for name, outcomes in results.items()
        },
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(workload: str, entry: dict[str, Any] | None, learn_limit: int) -> str:
    if entry is None or "error" in entry:
        return "-" if entry is None else "failed"
    if workload == "learn" and entry["figure"] == learn_limit:
        return f"over {learn_limit}"
    ratio = entry["times_as_fast_as"].get(_base(workload))
    return _number(entry["figure"]) + (f" ({_number(ratio)}x)" if ratio else "")


def _table(ran: dict[str, dict[str, Any]], workloads: Sequence[str], learn_limit: int) -> list[str]:
    entries = {name: own for name, own in ran.items() if own.keys() & workloads}
    if not entries:
        return []
    columns = [w for w in workloads if any(w in own for own in entries.values())]
    rows = [["", *(f"{w} {_unit(w)}" for w in columns)]]
    rows += [
        [name, *(_cell(w, own.get(w), learn_limit) for w in columns)]
        for name, own in entries.items()
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def render(summary: dict[str, Any]) -> str:
    ran: dict[str, dict[str, Any]] = {}
    limits, usages, failures = [], [], []
    cap = summary["learn_limit"]
    for name, system in summary["systems"].items():
        entries = system["workloads"]
        errors = {w: entry["error"] for w, entry in entries.items() if "error" in entry}
        for reason in dict.fromkeys(errors.values()):
            which = ", ".join(w for w in errors if errors[w] == reason)
            failures.append(f"  {name} ({which}): {reason}")
        if len(errors) < len(entries):
            ran[name] = entries
            usages.append(f"  {name:16}{system['package']} {system['version']}: {system['usage']}")
        limit = _LIMITS.get(name)
        if share := entries.get("bulk", {}).get("times_as_fast_as", {}).get(limit):
            limits.append(f"In bulk, {name} reaches {share:.0%} of {limit}.")
        for workload in STREAMS:
            if leads := entries.get(workload, {}).get("times_as_fast_as"):
                said = " and ".join(f"{_number(x)}x {rival}" for rival, x in leads.items())
                limits.append(f"In {workload}, {name} reaches {said}.")
        if times := entries.get("learn", {}).get("seconds"):
            said = ", ".join(f"over {cap}" if each == cap else _number(each) for each in times)
            limits.append(f"By seed, {name} learns in {said} s.")
    title = (
        f"Medians of {summary['rounds']} round(s) on {summary['cores']} core(s). In brackets: "
        "times as fast, within a round, as zmq for calls, gym-sync for envs, ray for restarts, "
        "loop for collecting and sb3 for learning."
    )
    sections = [
        [title] if ran else [],
        _table(ran, [workload for workload in WORKLOADS if workload not in TRAINING], cap),
        _table(ran, TRAINING, cap),
        limits,
        ["How each was used", *usages] if usages else [],
        ["Did not run", *failures] if failures else [],
    ]
    return "".join("\n" + "\n".join(lines) + "\n" for lines in sections if lines)
