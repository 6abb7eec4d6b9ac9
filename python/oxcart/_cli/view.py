"""Draws an interval of a peer's life. It fits 80 columns, and gives more to names."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from oxcart._cli import text
from oxcart._cli.interval import OUTCOMES, Interval, percentile

_NOTHING = "-"
_NARROWEST_NAME = 8


class _Table:
    """A column of names, and then figures. Widths are fixed, so that nothing jumps."""

    def __init__(self, title: str, *columns: tuple[str, int]) -> None:
        self._title = title
        self._columns = columns
        self.rows: list[tuple[str, Sequence[str], str]] = []

    def add(self, name: str, *cells: str, style: str = "") -> None:
        self.rows.append((text.printable(name), cells, style))

    def lines(self, width: int, most_rows: int) -> list[Text]:
        room = width - sum(abs(column_width) + 1 for _, column_width in self._columns)
        longest = max(cell_len(name) for name, _, _ in [(self._title, (), ""), *self.rows])
        name_width = max(min(room, max(longest, 80 - (width - room))), _NARROWEST_NAME)
        shown = self.rows if len(self.rows) <= most_rows else self.rows[: most_rows - 1]
        heading = self._title, [heading for heading, _ in self._columns], "reverse"
        lines = [self._line(name_width, *row) for row in (heading, *shown)]
        if hidden := len(self.rows) - len(shown):
            lines.append(Text(f"and {hidden} more", "dim"))
        return [Text(), *lines]

    def _line(self, name_width: int, name: str, cells: Sequence[str], style: str) -> Text:
        line = Text(name, style)
        line.truncate(name_width, overflow="ellipsis", pad=True)
        for cell, (_, width) in zip(cells, self._columns, strict=True):
            line.append(" " + (cell.rjust(width) if width > 0 else cell.ljust(-width)))
        return line


def draw(peer: Interval, address: str, staleness: str, width: int, height: int) -> list[Text]:
    """`staleness` says why the interval is not the latest, if it is not."""
    kinds = _functions, _not_served, _batches, _sessions, _streams, _replays, _outgoing, _links
    tables = [table for kind in kinds if (table := kind(peer)).rows]
    lines = _summary(peer, address, staleness)
    left = height - len(lines) - 2 * len(tables)
    shares = {}
    for index, table in enumerate(sorted(tables, key=lambda table: len(table.rows))):
        shares[table] = min(len(table.rows), max(left // (len(tables) - index), 1))
        left -= shares[table]
    for table in tables:
        lines += table.lines(width, shares[table])
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _summary(peer: Interval, address: str, staleness: str) -> list[Text]:
    title = Text.assemble(
        (text.printable(peer.now["name"]), "bold"),
        f" at {text.printable(address)}, up {text.duration(peer.now['uptime_seconds'])}",
    )
    if staleness:
        return [title, Text(text.printable(staleness), "bold red")]
    totals = (
        f"functions {len(peer.now['functions'])}   links {len(peer.now['links'])}"
        f"   in {text.size(peer.rate('bytes_received'))}/s"
        f"   out {text.size(peer.rate('bytes_sent'))}/s"
        f"   over the last {text.duration(peer.seconds)}"
    )
    return [title, Text(totals)]


def _functions(peer: Interval) -> _Table:
    table = _Table(
        "FUNCTION",
        *(("CALLS/S", 7), ("ERR/S", 5), ("ERRORS", 6), ("QUEUED", 6), ("RUNNING", 9)),
        *(("QUEUE p50/p99", 14), ("RUN p50/p99", 13)),
    )
    functions = peer.parts("functions")
    for name in sorted(functions, key=lambda name: _urgency(functions[name]), reverse=True):
        function = functions[name]
        running, age = text.count(function.now["running"]), function.now["running_seconds"]
        is_slow = _is_slow(function)
        table.add(
            name,
            text.count(function.rate("calls")),
            text.count(function.rate("errors")),
            text.count(function.now["errors"]),
            text.count(function.now["queued"]),
            f"{running} {text.duration(age)}" if is_slow else running,
            _times(function, "queue_seconds"),
            _times(function, "run_seconds"),
            style="red" if _is_failing(function) else "yellow" if is_slow else "",
        )
    return table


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


def _not_served(peer: Interval) -> _Table:
    table = _Table(
        "NOT SERVED BY", ("EXPIRED/S", 9), ("EXPIRED", 7), ("CANCELLED", 9), ("REFUSED", 7)
    )
    for name, function in peer.parts("functions").items():
        counts = [function.now.get(key, 0) for key in ("expired", "cancelled", "refused")]
        if any(counts):
            table.add(name, *map(text.count, (function.rate("expired"), *counts)))
    return table


def _outgoing(peer: Interval) -> _Table:
    table = _Table(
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


def _batches(peer: Interval) -> _Table:
    table = _Table(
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


def _sessions(peer: Interval) -> _Table:
    table = _Table("SESSIONS OF", ("OPEN", 7), ("CLOSED", 7), ("LOST", 7), ("IDLE", 7))
    for name, function in peer.parts("functions").items():
        ended = function.now.get("sessions_ended", {})
        counts = [function.now.get("sessions", 0)]
        counts += [ended.get(reason, 0) for reason in ("closed", "lost", "idle")]
        if any(counts):
            table.add(name, *map(text.count, counts))
    return table


def _streams(peer: Interval) -> _Table:
    table = _Table("STREAMS OF", ("OPEN", 7), ("ITEMS/S", 7), ("ITEMS", 7))
    for name, function in peer.parts("functions").items():
        streams, items = (function.now.get(key, 0) for key in ("streams", "items"))
        if streams or items:
            table.add(name, *map(text.count, (streams, function.rate("items"), items)))
    return table


def _replays(peer: Interval) -> _Table:
    table = _Table(
        "REPLAY OF",
        *(("ITEMS", 7), ("CAPACITY", 8), ("ADDED/S", 8), ("DRAWN/S", 8)),
        *(("UPDATED/S", 9), ("IGNORED/S", 9)),
    )
    for name, function in peer.parts("functions").items():
        if now := function.now.get("replay"):
            replay = Interval(function.before.get("replay", {}), now, peer.seconds)
            rates = map(replay.rate, ("inserted", "sampled", "updated", "ignored"))
            table.add(name, *map(text.count, (now["size"], now["capacity"], *rates)))
    return table


def _links(peer: Interval) -> _Table:
    table = _Table(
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
