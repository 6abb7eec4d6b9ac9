"""The moolib layer's Broker, Group and all-reduce."""

import asyncio
import operator
import signal
import time
from unittest import mock

import pytest
import torch
from support.moolib import Cluster, make_rpc
from support.waiting import PATIENCE, eventually

from oxcart import moolib
from oxcart.moolib import _broker, _futures, _log


@pytest.fixture(scope="module")
def five():
    """Enough for a tree of three levels. Tests leave its epoch alone."""
    cluster = Cluster()
    for index, name in enumerate("abcde"):
        cluster.join(name, order=-index)
    cluster.settle()
    return cluster


def cluster_of(names):
    cluster = Cluster()
    for name in names:  # One at a time, since they are listed by their first contact.
        cluster.join(name)
        cluster.settle()
    return cluster, *cluster.groups.values()


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def test_members_are_listed_by_sort_order(five):
    for group in five.groups.values():
        assert (group.members(), group.active(), group.name()) == (list("edcba"), True, "all")
        assert 0 < group.sync_id() < 2**32


def test_a_name_can_be_reused_back_to_back(five):
    async def member(index, group):
        return [await group.all_reduce("sum", torch.tensor(index + step)) for step in range(20)]

    async def everyone():
        members = [member(*each) for each in enumerate(five.groups.values())]
        return await asyncio.wait_for(asyncio.gather(*members), PATIENCE)

    assert asyncio.run(everyone()) == [[10 + 5 * step for step in range(20)]] * 5


def test_an_op_may_be_positional_and_change_its_first_argument(five):
    futures = [group.all_reduce("or", {name}, operator.ior) for name, group in five.groups.items()]
    assert results(futures) == [set("abcde")] * 5
    assert isinstance(futures[0], moolib.AllReduce) and not isinstance(futures[0], moolib.Future)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"op": lambda a, b: 1 / 0, "num_trees": 2}, "ZeroDivisionError"), ({}, "shapes")],
)
def test_a_merge_that_fails_does_so_on_every_member(five, options, reason):
    groups = enumerate(five.groups.values())
    for future in [group.all_reduce("bad", torch.ones(size), **options) for size, group in groups]:
        with pytest.raises(RuntimeError, match=reason):
            future.result(PATIENCE)


def test_misuse_raises_at_once(five):
    first, *rest = five.groups.values()
    with pytest.raises(RuntimeError, match="needs an op"):
        first.all_reduce("x", [1])
    future = first.all_reduce("twice", torch.ones(()))
    with pytest.raises(RuntimeError, match="in flight"):
        first.all_reduce("twice", torch.ones(()))
    assert (
        results([future, *[group.all_reduce("twice", torch.ones(())) for group in rest]]) == [5] * 5
    )


def test_a_group_is_inactive_until_its_broker_is_updated():
    cluster = Cluster("another broker")
    group = cluster.join("a")
    assert (group.update(), group.active(), group.sync_id(), group.members()) == (
        False,
        False,
        0,
        [],
    )
    with pytest.raises(RuntimeError, match="not a member"):
        group.all_reduce("x", torch.ones(1))
    group.set_broker_name("another broker")
    del cluster.groups["a"]
    cluster.poll_until(group.update)
    alone = group.all_reduce("x", data := torch.ones(1))
    assert alone.done() and alone.result() is data


def test_an_rpc_can_be_broker_and_member_at_once():
    rpc = make_rpc("broker")
    cluster = Cluster()
    cluster.others = [moolib.Broker(rpc), group := moolib.Group(rpc, name="own")]
    cluster.poll_until(group.active)
    assert group.members() == ["broker"]


def test_a_member_that_stops_updating_is_evicted_and_can_rejoin():
    cluster, a, b = cluster_of("ab")
    stalled = a.all_reduce("x", torch.ones(()))
    b.set_timeout(0.01)
    del cluster.groups["b"]
    while b._membership._beaten_at < 0:  # Until it has sent its new timeout.
        b.update()
    cluster.poll_until(lambda: a.members() == ["a"])
    assert "changed" in str(stalled.exception())

    b.set_timeout(10 * PATIENCE)
    cluster.groups["b"] = b
    cluster.poll_until(
        lambda: a.members() == b.members() == ["a", "b"] and a.sync_id() == b.sync_id()
    )
    assert results([group.all_reduce("x", torch.ones(())) for group in (a, b)]) == [2, 2]


def test_an_all_reduce_that_times_out_forces_a_new_epoch():
    cluster, a, b = cluster_of("ab")
    before = a.sync_id()
    stalled = a.all_reduce("x", torch.ones(()))
    cluster.rpcs["a"].set_timeout(0)
    with pytest.raises(RuntimeError, match="timed out"):
        stalled.result()
    cluster.rpcs["a"].set_timeout(PATIENCE)
    cluster.poll_until(lambda: a.sync_id() == b.sync_id() not in (0, before))
    assert results([group.all_reduce("x", torch.ones(())) for group in (a, b)]) == [2, 2]


def test_a_group_turns_inactive_without_its_broker_and_joins_the_next():
    cluster, a = cluster_of("a")
    cluster.broker = moolib.Broker()  # It listens nowhere.
    a.set_timeout(0.01)
    cluster.poll_until(lambda: not a.active())
    a.set_timeout(10 * PATIENCE)
    cluster.broker = moolib.Broker(make_rpc("broker", listen=cluster.address))
    cluster.poll_until(a.active)
    assert a.members() == ["a"]


def test_a_member_that_restarts_under_its_name_gets_a_new_epoch():
    cluster = Cluster()
    cluster.join("a")
    cluster.settle()
    before = cluster.groups["a"].sync_id()
    del cluster.rpcs["a"], cluster.groups["a"]
    group = cluster.join("a")
    cluster.poll_until(group.active)
    assert group.sync_id() != before


def test_an_op_may_change_tensors_that_were_made_under_inference_mode(five):
    with torch.inference_mode():
        groups = five.groups.values()
        futures = [group.all_reduce("add", torch.ones(()), operator.iadd) for group in groups]
    assert results(futures) == [5] * 5


def test_a_sum_of_bools_or_of_sparse_tensors_keeps_their_kind(five):
    groups = list(enumerate(five.groups.values()))
    flags = results([group.all_reduce("any", torch.tensor([i > 2, False])) for i, group in groups])
    assert (flags[0].dtype, flags[0].tolist()) == (torch.bool, [True, False])
    sparse = results([group.all_reduce("sparse", torch.eye(2).to_sparse()) for _, group in groups])
    assert sparse[0].is_sparse and sparse[0].to_dense().equal(5 * torch.eye(2))


def test_an_all_reduce_never_succeeds_with_fewer_members_than_are_listed():
    cluster, a, b = cluster_of("abc")[:3]
    before = [group.all_reduce("before", torch.ones(())) for group in (a, b)]
    del cluster.rpcs["c"], cluster.groups["c"]
    eventually(lambda: all(len(group._membership._native.members) == 2 for group in (a, b)))
    after = [group.all_reduce("after", torch.ones(())) for group in (a, b)]
    with pytest.raises(RuntimeError, match="changed"):
        after[0].result(PATIENCE)  # A thread that waits is let go, since it cannot update.
    assert a.members() == list("abc") and not any(each.done() for each in (*before, after[1]))
    cluster.settle()
    assert all("changed" in str(future.exception()) for future in (*before, *after))


def test_a_member_keeps_its_place_when_it_forces_a_new_epoch():
    cluster, older = cluster_of("b")
    newer = cluster.join("a")
    cluster.settle()
    before, stalled = older.sync_id(), older.all_reduce("x", torch.ones(()))
    cluster.rpcs["b"].set_timeout(0)
    stalled.wait()
    cluster.rpcs["b"].set_timeout(PATIENCE)
    cluster.poll_until(lambda: older.sync_id() == newer.sync_id() != before)
    assert older.members() == newer.members() == ["b", "a"]


def be_a_member(parent, address):
    group = moolib.Group(make_rpc("child", connect=address), "all")
    group.set_timeout(2)
    while True:
        group.update()
        time.sleep(0.01)


def test_a_frozen_member_is_evicted_while_its_link_lasts_and_rejoins_when_it_thaws(start_child):
    cluster = Cluster()
    child = start_child(be_a_member, cluster.address)
    group = cluster.join("a")
    cluster.poll_until(lambda: len(group.members()) == 2)
    child.signal(signal.SIGSTOP)
    cluster.poll_until(lambda: group.members() == ["a"])
    assert "child" in cluster.broker._rpc._endpoint.peer().stats()["links"]
    child.signal(signal.SIGCONT)
    cluster.poll_until(lambda: group.members() == ["a", "child"])


def test_a_broker_logs_a_member_of_the_first_release_once(monkeypatch):
    monkeypatch.setattr(_log, "_logger", logger := mock.Mock())
    cluster = Cluster()
    old = make_rpc("old", connect=cluster.address)
    for _ in range(2):
        _futures.ask(old._endpoint, "broker", "Broker", "heartbeat", "all", "old", 10.0, 0).wait()
    logger.error.assert_called_once()
    assert "'old' cannot join 'all', since it runs Oxcart's first" in logger.error.call_args.args[0]


def test_a_member_logs_a_broker_of_the_first_release(monkeypatch):
    monkeypatch.setattr(_log, "_logger", logger := mock.Mock())
    monkeypatch.delattr(_broker._Leases, "renew")
    cluster = Cluster()
    group = cluster.join("a")
    cluster.poll_until(lambda: logger.error.called)
    assert "upgrade its broker and all its members" in logger.error.call_args.args[0]
    assert not group.active()
