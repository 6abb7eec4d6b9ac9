"""Draws an interval of a peer's life, or of a fleet's."""

import re

from rich.text import Text

from oxcart._cli import text
from oxcart._cli.fleet import Sample
from oxcart._cli.interval import OUTCOMES, Interval, Total, percentile
from oxcart._cli.table import Table, lay_out

_NOTHING = "-"


def draw(peer: Interval, address: str, staleness: str, width: int, height: int) -> list[Text]:
    """`staleness` says why the interval is not the latest, if it is not."""
    tables = [*_work(peer), _links(peer)]
    return lay_out(_summary(peer, address, staleness), tables, width, height)


def draw_fleet(sample: Sample, title: str, lack: str, width: int, height: int) -> list[Text]:
    """`lack` names a glob that has no match, if there is one."""
    total = Total.of(sample.intervals.values())
    totals = (
        f"peers {len(sample.intervals) + len(sample.problems)}"
        f"   not answering {len(sample.problems)}   {_traffic(total)}"
    )
    status = Text(text.printable(lack), "bold red") if lack else Text(totals)
    summary = [Text(text.printable(title), "bold"), status]
    return lay_out(summary, [_members(sample), *_work(total)], width, height)


def _work(peer: Interval) -> list[Table]:
    kinds = _functions, _not_served, _batches, _sessions, _streams, _replays, _topics, _outgoing
    return [kind(peer) for kind in kinds]


def _summary(peer: Interval, address: str, staleness: str) -> list[Text]:
    title = Text.assemble(
        (text.printable(peer.now["name"]), "bold"),
        f" at {text.printable(address)}, up {text.duration(peer.now['uptime_seconds'])}",
    )
    if staleness:
        return [title, Text(text.printable(staleness), "bold red")]
    totals = (
        f"functions {len(peer.now['functions'])}   links {len(peer.now['links'])}"
        f"   {_traffic(peer)}   over the last {text.duration(peer.seconds)}"
    )
    return [title, Text(totals)]


def _traffic(peer: Interval) -> str:
    received, sent = (text.size(peer.rate(key)) for key in ("bytes_received", "bytes_sent"))
    return f"in {received}/s   out {sent}/s"


def _members(sample: Sample) -> Table:
    table = Table(
        "PEER",
        *(("UP", 6), ("LINKS", 5), ("CALLS/S", 7), ("ERR/S", 5), ("QUEUED", 6), ("RUNNING", 9)),
        ("RUN p50/p99", 13),
    )
    for name in sorted(sample.problems, key=_by_number):
        table.add_problem(name, sample.problems[name])
    idle = Interval({}, {"queued": 0, "running": 0, "running_seconds": 0}, 0)
    work = {
        name: Total.of([idle, *sample.intervals[name].parts("functions").values()])
        for name in sorted(sample.intervals, key=_by_number)
    }
    for name in sorted(work, key=lambda name: _urgency(work[name])[:2], reverse=True):
        peer, functions = sample.intervals[name].now, work[name]
        table.add(
            name,
            text.duration(peer["uptime_seconds"]),
            text.count(len(peer["links"])),
            text.count(functions.rate("calls")),
            text.count(functions.rate("errors")),
            text.count(functions.now["queued"]),
            _running(functions),
            _times(functions, "run_seconds"),
            style=_style(functions),
        )
    return table


def _by_number(name: str) -> list[str]:
    """Puts model-2 before model-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _functions(peer: Interval) -> Table:
    table = Table(
        "FUNCTION",
        *(("CALLS/S", 7), ("ERR/S", 5), ("ERRORS", 6), ("QUEUED", 6), ("RUNNING", 9)),
        *(("QUEUE p50/p99", 14), ("RUN p50/p99", 13)),
    )
    functions = peer.parts("functions")
    for name in sorted(functions, key=lambda name: _urgency(functions[name]), reverse=True):
        function = functions[name]
        table.add(
            name,
            text.count(function.rate("calls")),
            text.count(function.rate("errors")),
            text.count(function.now["errors"]),
            text.count(function.now["queued"]),
            _running(function),
            _times(function, "queue_seconds"),
            _times(function, "run_seconds"),
            style=_style(function),
        )
    return table


def _running(function: Interval) -> str:
    running, age = text.count(function.now["running"]), function.now["running_seconds"]
    return f"{running} {text.duration(age)}" if _is_slow(function) else running


def _style(function: Interval) -> str:
    return "red" if _is_failing(function) else "yellow" if _is_slow(function) else ""


def _urgency(function: Interval) -> tuple[bool, ...]:
    """A screen may lack room for all. Classes are few, so that rows seldom change places."""
    now = function.now
    has_started = function.seconds_within("queue_seconds", 50) is not None
    is_stalled = now["queued"] and not now["running"] and not has_started
    is_busy = function.rate("calls") or function.rate("items") or now["queued"] or now["running"]
    return _is_slow(function) or bool(is_stalled), _is_failing(function), bool(is_busy)


def _is_failing(function: Interval) -> bool:
    return bool(function.rate("errors") or function.rate("expired"))


def _is_slow(function: Interval) -> bool:
    return bool(function.now["running_seconds"] >= 1)


def _times(function: Interval, key: str) -> str:
    times = [function.seconds_within(key, percent) for percent in (50, 99)]
    return "/".join(text.duration(time) for time in times if time is not None) or _NOTHING


def _not_served(peer: Interval) -> Table:
    table = Table(
        "NOT SERVED BY", ("EXPIRED/S", 9), ("EXPIRED", 7), ("CANCELLED", 9), ("REFUSED", 7)
    )
    for name, function in peer.parts("functions").items():
        counts = [function.now.get(key, 0) for key in ("expired", "cancelled", "refused")]
        if any(counts):
            table.add(name, *map(text.count, (function.rate("expired"), *counts)))
    return table


def _outgoing(peer: Interval) -> Table:
    table = Table(
        "CALLS TO",
        *(("OK/S", 6), ("FAILED", 6), ("TIMED OUT", 9), ("CANCELLED", 9), ("LOST", 5)),
        *(("REFUSED", 7), ("TIME p50/p99", 13)),
    )
    for name, calls in peer.parts("outgoing").items():
        table.add(
            name,
            text.count(calls.rate("succeeded")),
            *(text.count(calls.now[outcome]) for outcome in OUTCOMES[1:]),
            _times(calls, "latency_seconds"),
        )
    return table


def _batches(peer: Interval) -> Table:
    table = Table(
        "BATCHES OF", ("PER S", 7), ("ROWS mean", 9), ("p50", 5), ("max", 5), (" CLOSED BY", -36)
    )
    for name, function in peer.parts("functions").items():
        if not function.now["batches"]:
            continue
        sizes, reasons = function.batch_sizes(), function.closed_by()
        if not sizes:
            table.add(name, "0", _NOTHING, _NOTHING, _NOTHING, f" {_NOTHING}")
            continue
        mean = sum(size * count for size, count in sizes.items()) / sizes.total()
        table.add(
            name,
            text.count(function.rate("batches")),
            *map(text.count, (mean, percentile(sizes, 50), max(sizes))),
            "".join(
                f" {text.printable(why)} {n / reasons.total():.0%}"
                for why, n in reasons.most_common(3)
            ),
        )
    return table


def _sessions(peer: Interval) -> Table:
    table = Table("SESSIONS OF", ("OPEN", 7), ("CLOSED", 7), ("LOST", 7), ("IDLE", 7))
    for name, function in peer.parts("functions").items():
        ended = function.now.get("sessions_ended", {})
        counts = [function.now.get("sessions", 0)]
        counts += [ended.get(reason, 0) for reason in ("closed", "lost", "idle")]
        if any(counts):
            table.add(name, *map(text.count, counts))
    return table


def _streams(peer: Interval) -> Table:
    table = Table("STREAMS OF", ("OPEN", 7), ("ITEMS/S", 7), ("ITEMS", 7))
    for name, function in peer.parts("functions").items():
        streams, items = (function.now.get(key, 0) for key in ("streams", "items"))
        if streams or items:
            table.add(name, *map(text.count, (streams, function.rate("items"), items)))
    return table


def _replays(peer: Interval) -> Table:
    table = Table(
        "REPLAY OF",
        *(("ITEMS", 7), ("CAPACITY", 8), ("ADDED/S", 8), ("DRAWN/S", 8)),
        *(("UPDATED/S", 9), ("IGNORED/S", 9)),
    )
    for name, function in peer.parts("functions").items():
        if now := function.now.get("replay"):
            rates = map(function.part("replay").rate, ("inserted", "sampled", "updated", "ignored"))
            table.add(name, *map(text.count, (now["size"], now["capacity"], *rates)))
    return table


def _topics(peer: Interval) -> Table:
    table = Table(
        "TOPIC",
        *(("PUBLISHED/S", 11), ("RECEIVED/S", 10), ("BYTES/S in", 10), ("out", 6)),
        *(("HOSTS", 5), ("RELAY FAILURES", 14)),
    )
    for name, topic in peer.parts("topics").items():
        table.add(
            name,
            *(text.count(topic.rate(key)) for key in ("published", "received")),
            *(text.size(topic.rate(key)) for key in ("bytes_fetched", "bytes_served")),
            *(text.count(topic.now[key]) for key in ("hosts", "relay_failures")),
        )
    return table


def _links(peer: Interval) -> Table:
    table = Table(
        "PEER",
        *(("LINK", 5), ("CALLS/S in", 10), ("out", 5), ("BYTES/S in", 10), ("out", 6)),
        *(("AWAITED", 7), ("RESUMES", 7)),
    )
    for name, link in peer.parts("links").items():
        table.add(
            name,
            text.printable(link.now["transport"]),
            text.count(link.rate("calls_received")),
            text.count(link.rate("calls_sent")),
            text.size(link.rate("bytes_received")),
            text.size(link.rate("bytes_sent")),
            text.count(link.now["calls_in_flight"]),
            text.count(link.now["resumes"]),
        )
    return table
