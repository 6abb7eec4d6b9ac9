"""Feeding a Batcher from the network."""

import pytest
import torch
from support.compare import assert_same
from support.links import listen_address, transport_between, transport_option
from support.waiting import MOMENT, PATIENCE, PROMPT, in_background, results

import oxcart
from oxcart import Batcher

t = torch.tensor


def send_unrolls(parent, address, transport, actor):
    with oxcart.Peer(transport=transport_option(transport)) as peer:
        peer.connect(address)
        for step in range(20):
            unroll = {"obs": torch.full((5, 2000), 100 * actor + step), "actor": actor}
            peer.call("server", "unroll", unroll)
        return transport_between(peer, "server")


def test_items_from_several_processes_are_batched(server, transport, socket_dir, start_child):
    batcher = Batcher(4, dim=1, capacity=2, values={"actor": "each"})
    server.collect("unroll", batcher)
    address = server.listen(listen_address(transport, socket_dir))
    actors = [start_child(send_unrolls, address, transport, actor) for actor in range(3)]

    received = {0: [], 1: [], 2: []}
    for _ in range(15):
        batch = batcher.get(PATIENCE)
        assert_same(batch["obs"], batch["obs"][:1, :, :1].expand(5, 4, 2000))
        for actor, number in zip(batch["actor"], batch["obs"][0, :, 0].tolist(), strict=True):
            received[actor].append(number - 100 * actor)
    assert received == {actor: list(range(20)) for actor in range(3)}
    assert [actor.receive() for actor in actors] == [transport] * 3


def test_cat_mode_carries_overflow_into_the_next_batch(server, remote):
    batcher = Batcher(4, capacity=8)
    server.collect("add", batcher, mode="cat")
    assert [remote.add(part) for part in torch.arange(12).split([3, 7, 2])] == [None] * 3
    assert_same([batcher.get(0) for _ in range(3)], list(torch.arange(12).split(4)))
    assert server.stats()["functions"]["add"]["calls"] == 3


def test_local_and_remote_items_share_a_batch(server, remote):
    batcher = Batcher(2, capacity=1)
    server.collect("add", batcher)
    batcher.stack({"a": t(1), "b": t(2)})
    remote.add({"b": t(20), "a": t(10)})
    assert_same(batcher.get(0), {"a": t([1, 10]), "b": t([2, 20])})


@pytest.fixture
def full(server, remote):
    """A batcher, served as "add", that has reached its capacity with the item 0."""
    batcher = Batcher(1, capacity=1)
    server.collect("add", batcher)
    server.define("ping", lambda: None)
    remote.add(t(0))
    return batcher


def test_callers_wait_in_order_while_the_capacity_is_reached(full, remote):
    futures = [remote.add.submit(t(index)) for index in range(1, 5)]
    with pytest.raises(oxcart.Timeout):
        futures[0].result(MOMENT)
    remote.ping()
    assert len(full) == 1
    assert [full.get(PATIENCE).item() for _ in range(5)] == list(range(5))
    assert results(futures) == [None] * 4


def test_an_item_cancelled_while_it_waits_is_never_added(full, remote):
    cancelled = remote.add.submit(t(-1))
    with pytest.raises(oxcart.Timeout):
        cancelled.result(MOMENT)
    cancelled.cancel()
    remote.add.submit(t(1))
    remote.ping()
    assert [full.get(PATIENCE).item() for _ in range(2)] == [0, 1]


def test_closing_the_batcher_fails_waiting_and_later_callers(full, remote):
    waiting = remote.add.submit(t(1))
    remote.ping()
    full.close()
    assert type(waiting.exception(PROMPT)) is oxcart.BatchError
    with pytest.raises(oxcart.BatchError, match="closed"):
        remote.add(t(2))


def test_closing_the_peer_fails_waiting_callers_and_leaves_the_batcher_open(full, server, remote):
    waiting = remote.add.submit(t(1))
    remote.ping()
    in_background(server.close).result(PROMPT)
    assert type(waiting.exception(PROMPT)) is oxcart.PeerLost
    assert full.get(0).item() == 0
    full.stack(t(2))
    assert full.get(0).item() == 2


def test_a_misfit_fails_its_caller_and_spares_the_batch(server, remote):
    batcher = Batcher(2, capacity=1)
    server.collect("add", batcher)
    remote.add({"obs": torch.zeros(3)})
    with pytest.raises(oxcart.BatchError, match="obs"):
        remote.add({"obs": torch.zeros(4)})
    remote.add({"obs": torch.ones(3)})
    assert_same(batcher.get(0), {"obs": t([[0.0] * 3, [1.0] * 3])})


@pytest.mark.parametrize("args", [(), (t(1), t(2))], ids=["none", "two"])
def test_a_collector_takes_exactly_one_argument(server, remote, args):
    batcher = Batcher(1, capacity=1)
    server.collect("add", batcher)
    with pytest.raises(oxcart.Error, match="argument"):
        remote.add(*args)
    assert batcher.empty()


def test_collect_checks_its_arguments(server):
    with pytest.raises(ValueError, match="capacity"):
        server.collect("add", Batcher(2))
    with pytest.raises(ValueError, match="pile"):
        server.collect("add", Batcher(2, capacity=1), mode="pile")
    with pytest.raises(TypeError):
        server.collect("add", [])


def test_batches_hold_the_kind_of_arrays_that_the_collecting_peer_asks_for(make_peer):
    peer, batcher = make_peer("collector", arrays="numpy"), Batcher(1, capacity=1)
    peer.collect("add", batcher)
    peer.call("collector", "add", t([1, 2]))
    assert_same(batcher.get(PATIENCE), t([[1, 2]]).numpy())


def test_sparse_indices_with_no_data_cannot_claim_much_memory(server, remote):
    server.collect("add", oxcart.Batcher(2, capacity=1))
    entries = 1 << 24
    indices, values = torch.empty(0, entries, dtype=torch.long), torch.empty(entries, 0)
    with pytest.raises(oxcart.BatchError, match="huge dim"):
        remote.add(torch.sparse_coo_tensor(indices, values, (0,), check_invariants=False))
