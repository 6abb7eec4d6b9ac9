"""Groups of options, checked when they are made."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from oxcart import _checks
from oxcart._checks import Devices, Dims, Mode, Side, Values

_DEEPEST = 500  # `kMaxDepth` in the core, which walks trees by recursion.
_SHORTEST = 0.01
_LEAST_COUNTS = {
    "max_message_bytes": 1,
    "max_queued_bytes": 1,
    "max_total_queued_bytes": 1,
    "max_shared_bytes": 0,
    "max_leaves": 1,
    "max_connections": 1,
    "max_handshakes": 1,
    "max_handshake_bytes": 4096,
}


def _settle(options: object, **clean: object) -> None:
    vars(options).update(clean)  # The classes are frozen.


@dataclass(frozen=True)
class Limits:
    """What a peer accepts. On a link, the smaller of the two ends' values holds.

    max_message_bytes: of one call's arguments, or of one result.
    max_depth: the containers around any leaf of a tree.
    max_queued_bytes: of unanswered calls to one function over one link. Callers then wait.
    max_shared_bytes: of large leaves that are held in shared memory, per link and direction.
    dead_after: seconds of silence after which a peer is lost.
    max_leaves: of one tree. It may have as many containers.
    max_connections: links to other peers.
    max_handshakes: accepted connections that have yet to authenticate.
    handshake_timeout, max_handshake_bytes: the seconds and bytes that each of those may take.
    max_total_queued_bytes: of unanswered calls from all peers together. Callers then wait.
    """

    max_message_bytes: int = 16 << 30
    max_depth: int = 64
    max_queued_bytes: int = 256 << 20
    max_shared_bytes: int = 1 << 30
    dead_after: float = 10.0
    _: KW_ONLY
    max_leaves: int = 1 << 22
    max_connections: int = 8192
    max_handshakes: int = 1024
    handshake_timeout: float = 10.0
    max_handshake_bytes: int = 16 << 10
    max_total_queued_bytes: int = 512 << 20

    def __post_init__(self) -> None:
        _settle(self, max_depth=_checks.integer("max_depth", self.max_depth, 1, _DEEPEST))
        for name, least in _LEAST_COUNTS.items():
            _settle(self, **{name: _checks.integer(name, getattr(self, name), least)})
        for name in ("dead_after", "handshake_timeout"):
            seconds = _checks.seconds(name, getattr(self, name))
            if seconds < _SHORTEST:
                raise ValueError(f"{name} must be at least {_SHORTEST} s, not {seconds}")
            _settle(self, **{name: seconds})


@dataclass(frozen=True)
class Pad:
    """How a leaf whose size differs between items is padded.

    dims: those of an item that may differ, or "all". Joined rows ("cat") count as items.
    multiple_of, length: of the padded size, for all of `dims` or for each. A length of None fits
        the largest item.
    """

    dims: Dims = 0
    value: complex = 0
    multiple_of: int | Sequence[int] = 1
    _: KW_ONLY
    side: Side = "right"
    length: int | Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        steps, lengths = _checks.several(self.multiple_of), _checks.several(self.length)
        _settle(
            self,
            dims=_checks.dims(self.dims),
            value=_checks.number("value", self.value),
            multiple_of=tuple(_checks.integer("multiple_of", step, 1) for step in steps),
            side=_checks.choice("side", self.side, "right", "left"),
            length=tuple(None if n is None else _checks.integer("length", n, 0) for n in lengths),
        )


Pads: TypeAlias = Pad | Mapping[str, Pad]


def clean_pads(pads: Pads | None) -> dict[str, Pad] | None:
    """A lone Pad is for every array."""
    if pads is None:
        return None
    if not isinstance(pads, Mapping):
        return {"": _checks.instance("pad", pads, Pad)}
    return {
        _checks.instance("a path in pad", path, str): _checks.instance(f"pad[{path!r}]", pad, Pad)
        for path, pad in pads.items()
    }


@dataclass(frozen=True)
class Batching:
    """How the calls to a function are joined into batches.

    max_size: the most rows in a batch.
    max_wait: seconds that the oldest call may wait for its batch to fill. With None, a free worker
        takes what is queued. math.inf gives only full batches.
    mode: "stack" makes each call a row on a new dim 0; "cat" joins calls along their dim 0.
    values: what becomes of plain leaves: "match", "each" or "stack", or a dict of these by path.
    device: where batches arrive, or a list with one for each worker.
    pad: by path, the leaves that may differ in size. Each arrives as a Padded.
    max_cost: the most positions, padding included, that a padded leaf of a batch may have. With
        None, a batch is parted rather than take over eight times the memory of its rows.
    sizes: filler rows round each batch up to one of these.
    isolate_errors: when the handler raises, rerun halves until the guilty calls fail alone.
    """

    max_size: int
    _: KW_ONLY
    max_wait: float | None = None
    device: Devices = "cpu"
    mode: Mode = "stack"
    values: Values = "match"
    pad: Pads | None = None
    sizes: Sequence[int] | None = None
    max_cost: int | None = None
    isolate_errors: bool = False

    def __post_init__(self) -> None:
        _settle(
            self,
            max_size=_checks.integer("max_size", self.max_size, 1),
            device=devices[0] if len(devices := _checks.devices(self.device)) == 1 else devices,
            pad=clean_pads(self.pad),
            mode=_checks.mode(self.mode),
            values=_checks.values(self.values),
            isolate_errors=_checks.flag("isolate_errors", self.isolate_errors),
        )
        if self.max_wait is not None:
            _settle(self, max_wait=_checks.seconds("max_wait", self.max_wait))
        if self.max_cost is not None:
            _settle(self, max_cost=_checks.integer("max_cost", self.max_cost, 1))
            if not self.pad:
                raise ValueError("max_cost counts padded positions, so it needs pad")
        if self.sizes is not None:
            _settle(self, sizes=self._clean_sizes(self.sizes))

    def _clean_sizes(self, given: Iterable[int] | int) -> tuple[int, ...]:
        sizes = _checks.several(given)
        clean = tuple(sorted({_checks.integer("each of sizes", size, 1) for size in sizes}))
        if max(clean, default=0) < self.max_size:
            raise ValueError(f"none of sizes {clean} can hold a batch of max_size {self.max_size}")
        return clean
