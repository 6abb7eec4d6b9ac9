"""Peers' statistics for Prometheus."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from oxcart._actors.spawn import Actor, processes
from oxcart._calls.peer import Peer
from oxcart._calls.remote import Remote
from oxcart._cli.interval import OUTCOMES
from oxcart._cli.probe import STATS, Stats
from oxcart._cli.text import printable
from oxcart._errors import Error
from oxcart._optional import extra

with extra("metrics"):
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.utils import floatToGoString

__all__ = ["Collector"]

# Seconds. Prometheus gives a scrape 10 by default, and then drops all of it.
_LONGEST_WAIT = 5.0

# From 10 µs to 100 s. Each is a bound of the core's histograms too, so the counts are exact.
_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5)] + [100]
_ROWS = [2**power for power in range(13)]

# A metric's name and help, by its key in the statistics. One that ends in _total is a counter.
_OF_PEERS = {
    "uptime_seconds": ("oxcart_uptime_seconds", "The age of the peer."),
    "bytes_sent": ("oxcart_sent_bytes_total", "Bytes sent over all links, past ones included."),
    "bytes_received": ("oxcart_received_bytes_total", "Bytes received over all links."),
    "calls_refused": ("oxcart_unrouted_calls_total", "Calls that found no function to take them."),
    "callers_waiting": ("oxcart_waiting_callers", "Callers that the total budget holds back."),
}
_OF_LINKS = {
    "bytes_sent": ("oxcart_link_sent_bytes_total", "Bytes sent over a link."),
    "bytes_received": ("oxcart_link_received_bytes_total", "Bytes received over a link."),
    "calls_sent": ("oxcart_link_sent_calls_total", "Calls made to the other peer."),
    "calls_received": ("oxcart_link_received_calls_total", "Calls made by the other peer."),
    "calls_in_flight": ("oxcart_link_calls_in_flight", "Calls that await the other peer."),
    "resumes": ("oxcart_link_resumes_total", "Cuts that a link has outlived."),
}
_OF_FUNCTIONS = {
    "calls": ("oxcart_calls_total", "Calls that have arrived."),
    "errors": ("oxcart_call_errors_total", "Calls that were answered with an error."),
    "refused": ("oxcart_refused_calls_total", "Errors for which the handler never started."),
    "expired": ("oxcart_expired_calls_total", "Calls whose time ran out before their answer."),
    "cancelled": ("oxcart_cancelled_calls_total", "Calls whose caller cancelled or was lost."),
    "queued": ("oxcart_queued_calls", "Calls that wait for a worker or a batch."),
    "running": ("oxcart_running_handlers", "Runs of the handler that have yet to answer."),
    "running_seconds": ("oxcart_oldest_run_seconds", "The age of the oldest such run."),
    "padding_share": ("oxcart_padding_ratio", "The share of padding in all batches so far."),
    "sessions": ("oxcart_open_sessions", "Sessions that are open."),
    "streams": ("oxcart_open_streams", "Streams that have started, and not ended."),
    "items": ("oxcart_stream_items_total", "Items that streams have sent."),
}
_OF_TOPICS = {
    "published": ("oxcart_topic_published_values_total", "Values that this peer has published."),
    "received": ("oxcart_topic_received_values_total", "Values that its subscriptions have got."),
    "mapped": ("oxcart_topic_mapped_values_total", "Those that its own host had already."),
    "bytes_fetched": ("oxcart_topic_fetched_bytes_total", "Bytes of values that came over links."),
    "bytes_served": ("oxcart_topic_served_bytes_total", "Bytes sent as publisher or relay."),
    "relay_failures": ("oxcart_topic_relay_failures_total", "Times that a relay failed this peer."),
    "hosts": ("oxcart_topic_hosts", "Hosts that fetch this publisher's large values."),
}
_OF_REPLAYS = {
    "size": ("oxcart_replay_items", "Items that a replay can draw."),
    "capacity": ("oxcart_replay_capacity", "The rows or steps that it keeps."),
    "bytes": ("oxcart_replay_bytes", "The memory that it takes once it is full."),
    "inserted": ("oxcart_replay_inserted_items_total", "Items that were added."),
    "sampled": ("oxcart_replay_sampled_items_total", "Items that were drawn."),
    "updated": ("oxcart_replay_updated_items_total", "Items that were given a new priority."),
    "ignored": ("oxcart_replay_ignored_ids_total", "Ids in updates that were not of its items."),
}
_TIMES = {
    "queue_seconds": ("oxcart_queue_duration_seconds", "How long calls waited to start."),
    "run_seconds": ("oxcart_run_duration_seconds", "How long the handler took."),
}
_OUTGOING_TIMES = {
    "latency_seconds": ("oxcart_outgoing_duration_seconds", "How long this peer's calls took."),
}

_Labelled = Sequence[tuple[list[str], Stats]]


class Collector(registry.Collector):
    """Reports on `peers` at each scrape. Register one, for all the peers of a process.

    A Remote stands for a peer in another process, such as a C++ service, or for each live match of
    a glob. All are asked at once. If one does not answer within the Remote's timeout, or else its
    peer's but at most 5 s, only `oxcart_up` is reported for it, as 0. So it is for a Peer that is
    closed, and for an actor's replica that is running and has lost its link.
    """

    def __init__(self, *peers: Peer | Remote) -> None:
        for peer in peers:
            if not isinstance(peer, Peer | Remote):
                raise TypeError(f"a Collector takes Peers and Remotes, not {type(peer).__name__}")
        self._local = {peer.name: peer for peer in peers if isinstance(peer, Peer)}
        remotes = {peer._to: peer for peer in peers if isinstance(peer, Remote)}
        if len(self._local.keys() | remotes.keys()) < len(peers):
            raise ValueError("a Collector's peers must have different names")
        self._globs = {to: remote for to, remote in remotes.items() if set(to) & set("*?[")}
        self._named = {to: remote for to, remote in remotes.items() if to not in self._globs}
        for glob, remote in self._globs.items():
            remote._peer._members(glob, 0, 0)  # The search begins now, and a bad glob is refused.

    def describe(self) -> Iterable[Metric]:
        """Spares registering a scrape."""
        return _metrics({}, {})

    def collect(self) -> Iterable[Metric]:
        members = {glob: _members(remote) for glob, remote in self._globs.items()}
        remotes = {name: self._globs[glob] for glob in members for name in members[glob]}
        remotes |= self._named
        readers = {name: _ask(name, remotes[name]) for name in remotes if name not in self._local}
        running = [name for remote in self._globs.values() for name in _replicas(remote)]
        answers = {name: _read(reader) for name, reader in readers.items()}
        for name, peer in self._local.items():
            answers[name] = None if peer._has_closed.is_set() else _read(peer.stats)
        return _metrics(dict.fromkeys(running) | answers, members)


def _timeout(remote: Remote) -> float:
    if remote._timeout is not None:
        return remote._timeout
    return min(remote._peer._timeout(), _LONGEST_WAIT)


def _members(remote: Remote) -> list[str]:
    try:
        return remote._peer._members(remote._to, 0, _timeout(remote))
    except Error:  # Its peer is closed.
        return []


def _replicas(remote: Remote) -> list[str]:
    try:
        return [replica.name for replica in processes(remote)] if isinstance(remote, Actor) else []
    except Error:  # It was inherited over a fork.
        return []


def _ask(name: str, through: Remote) -> Callable[[], Stats | None]:
    """Returns what waits for the answer."""
    try:
        return Remote(through._peer, name, _timeout(through))[STATS].submit().result
    except (Error, ValueError):  # A name that is not UTF-8 grows when it is escaped.
        return lambda: None


def _read(reader: Callable[[], Stats | None]) -> Stats | None:
    try:
        return reader()
    except Error:
        return None


def _metrics(by_name: dict[str, Stats | None], members: dict[str, list[str]]) -> Iterator[Metric]:
    counts = GaugeMetricFamily("oxcart_members", "Live peers that match a glob.", labels=["glob"])
    for glob, names in members.items():
        counts.add_metric([printable(glob)], len(names))
    yield counts

    up = GaugeMetricFamily("oxcart_up", "Whether the peer has answered.", labels=["peer"])
    for name, stats in by_name.items():
        up.add_metric([printable(name)], stats is not None)
    yield up

    peers = [([printable(name)], stats) for name, stats in by_name.items() if stats is not None]
    links = [
        ([*labels, printable(other), printable(link["transport"])], link)
        for labels, stats in peers
        for other, link in stats["links"].items()
    ]
    functions, outgoing = _by_function(peers, "functions"), _by_function(peers, "outgoing")
    yield from _numbers(_OF_PEERS, ["peer"], peers)
    yield from _numbers(_OF_LINKS, ["peer", "other_peer", "transport"], links)
    yield from _numbers(_OF_FUNCTIONS, ["peer", "function"], functions)
    yield from _numbers(_OF_TOPICS, ["peer", "topic"], _by_function(peers, "topics"))
    replays = [(labels, stats.get("replay", {})) for labels, stats in functions]
    yield from _numbers(_OF_REPLAYS, ["peer", "function"], replays)
    yield from _times(_TIMES, functions)
    yield from _batches([(labels, stats) for labels, stats in functions if stats["batches"]])
    yield _ended_sessions(functions)
    yield _outcomes(outgoing)
    yield from _times(_OUTGOING_TIMES, outgoing)


def _by_function(peers: _Labelled, key: str) -> _Labelled:
    return [
        ([*labels, printable(name)], function)
        for labels, stats in peers
        for name, function in stats.get(key, {}).items()
    ]


def _numbers(
    table: dict[str, tuple[str, str]], label_names: list[str], sources: _Labelled
) -> Iterator[Metric]:
    for key, (name, help_text) in table.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family: Any = kind(name, help_text, labels=label_names)
        for labels, stats in sources:
            if key in stats:  # A peer of an earlier release counts less.
                family.add_metric(labels, stats[key])
        yield family


def _ended_sessions(functions: _Labelled) -> Metric:
    family = CounterMetricFamily(
        "oxcart_ended_sessions_total",
        "Sessions that have ended, by why.",
        labels=["peer", "function", "reason"],
    )
    for labels, stats in functions:
        ended = stats.get("sessions_ended", {})
        if stats.get("sessions") or any(ended.values()):  # Most functions never have one.
            for reason, count in ended.items():
                family.add_metric([*labels, printable(reason)], count)
    return family


def _outcomes(outgoing: _Labelled) -> Metric:
    family = CounterMetricFamily(
        "oxcart_outgoing_calls_total",
        "Calls that this peer has made, by how they ended.",
        labels=["peer", "function", "outcome"],
    )
    for labels, stats in outgoing:
        for outcome in OUTCOMES:
            family.add_metric([*labels, outcome], stats[outcome])
    return family


def _times(table: dict[str, tuple[str, str]], functions: _Labelled) -> Iterator[Metric]:
    for key, (name, help_text) in table.items():
        family = HistogramMetricFamily(name, help_text, labels=["peer", "function"])
        for labels, stats in functions:
            times = stats[key]
            total = times["mean"] * times["count"]
            family.add_metric(labels, _buckets(times["histogram"], _SECONDS), total)
        yield family


def _batches(functions: _Labelled) -> Iterator[Metric]:
    sizes = HistogramMetricFamily(
        "oxcart_batch_rows", "The real rows of batches.", labels=["peer", "function"]
    )
    closed = CounterMetricFamily(
        "oxcart_batches_total",
        "Batches, by why they took no more rows.",
        labels=["peer", "function", "closed_by"],
    )
    for labels, stats in functions:
        counts = list(stats["batch_sizes"].items())
        sizes.add_metric(labels, _buckets(counts, _ROWS), sum(rows * n for rows, n in counts))
        for reason, count in stats["closed_by"].items():
            closed.add_metric([*labels, printable(reason)], count)
    yield sizes
    yield closed


def _buckets(
    counts: Sequence[tuple[float, int]], bounds: Sequence[float]
) -> list[tuple[str, float]]:
    return [
        (floatToGoString(bound), sum(count for value, count in counts if value <= bound))  # type: ignore[no-untyped-call]
        for bound in (*bounds, float("inf"))
    ]
