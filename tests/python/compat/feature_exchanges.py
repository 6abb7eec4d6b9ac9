"""Exchanges that need what the second release added to the wire, between "broker" and "guest".

The recordings depend on them: add exchanges, and change none.
"""

import datetime
from collections import Counter, deque
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
import torch

import oxcart
from compat.exchanges import EXCHANGES, PATIENCE, Exchange, serve_calls

LONG = 150_000  # So many int32 take a long frame, and half of a stream's window.


def send_typed_values(peer):
    for value in (
        [HTTPStatus.OK, {1, 2}, frozenset("a"), range(1, 9, 2), slice(None, 3), ...],
        [bytearray(b"ab"), Path("a/b"), Decimal("1.50"), UUID(int=7)],
        [datetime.datetime(2027, 1, 2, 3, 4, tzinfo=datetime.UTC), datetime.timedelta(1, 2, 3)],
        [torch.float16, torch.device("cuda:1"), torch.sparse_csr, np.dtype(">i4"), np.float32],
        [Counter(a=2), deque([1, 2], maxlen=3), {HTTPStatus.OK: 1}],
    ):
        assert repr(peer.call("broker", "echo", value)) == repr(((value,), {}))


def serve_streams(peer):
    @peer.define("rows")
    def rows(size, count):
        for step in range(count):
            yield (torch.arange(size, dtype=torch.int32) + step) % 7

    def step(left):
        return left - 1, left, left == 1

    peer.define("down", oxcart.Steps(lambda first: first, step), batch=oxcart.Batching(1))


def read_streams(peer):
    remote = peer.remote("broker")
    for size, count in (3, 4), (LONG, 5), (1, 0):
        expected = [(torch.arange(size, dtype=torch.int32) + step) % 7 for step in range(count)]
        torch.testing.assert_close(list(remote.rows.stream(size, count)), expected)
    assert list(remote.down.stream(torch.tensor(3))) == [3, 2, 1]
    with pytest.raises(oxcart.NoSuchFunction):
        next(remote.absent.stream())


def serve_sessions(peer):
    batch, state = oxcart.Batching(2, mode="cat"), oxcart.State(torch.tensor(10))
    peer.define("add", lambda total, x: (total + x, total + x), batch=batch, state=state)


def use_a_session(peer):
    with peer.remote("broker").add.open(rows=2) as session:
        assert session(torch.tensor([1, 2])).tolist() == [11, 12]
        session.reset([True, False])
        assert session(torch.tensor([1, 2])).tolist() == [11, 14]
        session.reset()
        assert session(torch.tensor([5, 6])).tolist() == [15, 16]


def large_value():
    return torch.arange(1 << 20, dtype=torch.int32) % 7


def publish_large(peer):
    peer.publish("weights", large_value(), version=5)


def fetch_large(peer):
    weights = peer.subscribe("broker", "weights")
    version, value = weights.wait(timeout=PATIENCE)
    assert version == 5
    assert torch.equal(value, large_value())
    return weights


# The first release's exchanges now have grants, and extended epochs.
FEATURE_EXCHANGES = EXCHANGES | {
    "typed-values": Exchange(serve_calls, send_typed_values),
    "streams": Exchange(serve_streams, read_streams),
    "sessions": Exchange(serve_sessions, use_a_session),
    "large-topic": Exchange(publish_large, fetch_large),
}
# By the path of each recording, without its suffix
RECORDED = {
    f"{folder}/{name}": exchange
    for folder, exchanges in [("wire-1", EXCHANGES), ("wire-1-features", FEATURE_EXCHANGES)]
    for name, exchange in exchanges.items()
}
