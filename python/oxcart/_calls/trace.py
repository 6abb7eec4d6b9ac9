"""Traces for Perfetto."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from oxcart import _checks, _core, _logs
from oxcart._calls.peer import Peer


@contextmanager
def trace(
    peer: Peer,
    path: str | os.PathLike[str],
    *,
    others: str | Iterable[str] = (),
    max_bytes: int = 4 << 20,
) -> Iterator[None]:
    """Records the calls that `peer` makes and serves during the block, and writes them to `path`.

    others: the names of further peers to record, in whatever process or language they run.
    max_bytes: what each peer may keep, at about 100 bytes a call. The oldest calls go first.

    The file is written even if the block raises. `peer` must stay open until then.
    """
    _checks.instance("peer", peer, Peer)
    names = [_checks.instance("a name in others", name, str) for name in _checks.several(others)]
    most = _checks.integer("max_bytes", max_bytes, 0)
    file = Path(path).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise ValueError(f"{str(file)!r} is not a file in a folder that exists")
    recording = _core.Trace(peer, names, most)
    try:
        yield
    finally:
        events = recording.finish()
        # It holds the error messages of everyone's calls.
        with open(file, "wb", opener=partial(os.open, mode=0o600)) as out:
            out.write(events)
        _logs.flush()
