"""Membership: members and brokers that come, go, die and freeze."""

import ctypes
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from support.groups import BACKENDS, Club, await_members, reduce_anew
from support.processes import MIB, descriptor_count, thread_count
from support.waiting import (
    MOMENT,
    PATIENCE,
    PROMPT,
    eventually,
    in_background,
    in_threads,
    is_blocked,
    results,
)

import oxcart

QUICK = oxcart.Limits(dead_after=2)


def test_members_are_listed_oldest_first_and_each_change_is_logged(club, caplog):
    caplog.set_level(logging.INFO, "oxcart.links")
    groups = club.found(3)
    names, epoch = [club.peer_name(f"m{rank}") for rank in range(3)], groups[0].epoch
    assert [group.members for group in groups] == [names] * 3
    groups[0].leave()
    await_members(groups[1:], 2)
    assert (groups[0].members, groups[1].members) == ([], names[1:])
    assert groups[1].epoch > epoch
    eventually(
        lambda: f"'{names[0]}' is out of the group '{club.name}': it has left" in caplog.text
    )

    with pytest.raises(oxcart.Error, match="was left"):
        groups[0].all_reduce(1)
    again = oxcart.Group(club.peers[groups[0]], club.name, backend="oxcart")
    again.wait(3, PATIENCE)
    assert again.members == names[1:] + names[:1]


def test_a_group_forms_at_min_size_and_rests_below_it(club):
    groups = [club.join(f"m{rank}", min_size=4) for rank in range(3)]
    futures = [group.all_reduce(1) for group in groups]
    eventually(lambda: groups[0].epoch)
    with pytest.raises(oxcart.Timeout, match="which is under min_size"):
        groups[0].wait(1, MOMENT)
    assert groups[0].members == []

    groups.append(club.join("m3", min_size=4))
    assert results([*futures, groups[3].all_reduce(1)]) == [4] * 4
    groups[3].leave()
    await_members(groups[:3], 0)


def test_a_peer_can_be_in_several_groups(club):
    first, second = club.found(2)
    own = oxcart.Group(club.peers[first], club.name + " of my own")
    assert results([first.all_reduce(1), own.all_reduce(10), second.all_reduce(2)]) == [3, 10, 3]
    with pytest.raises(ValueError, match="already has a group"):
        oxcart.Group(club.peers[first], club.name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_joiner_fails_the_reductions_in_flight(club, backend):
    groups = club.found(2, backend=backend)
    future = groups[0].all_reduce(torch.ones(1))
    groups.append(club.join("joiner", backend=backend))
    with pytest.raises(oxcart.GroupChanged):
        future.result(PATIENCE)
    await_members(groups, 3)
    assert results([group.all_reduce(torch.ones(1)) for group in groups]) == [3] * 3


def _reduce_for_ever(parent, ticket, value):
    torch.set_num_threads(1)
    _, group = ticket.join()
    group.wait(1, PATIENCE)
    parent.send("joined")
    parent.recv()
    while True:
        reduce_anew(group, torch.full((MIB // 4,), value))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("victim_is_coordinator", [True, False])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_agree_on_every_round(club, start_child, backend, victim_is_coordinator, fault):
    options = {"backend": backend, "limits": QUICK, "timeout": 1000}
    groups = [] if victim_is_coordinator else club.found(2, **options)
    victim = start_child(_reduce_for_ever, club.ticket("victim", **options), 100.0)
    victim.receive()
    groups = groups or [club.join(name, **options) for name in ("m0", "m1")]
    await_members(groups, 3)
    sums = [[], []]

    def reduce(rank):
        tree = torch.full((MIB // 4,), 10.0**rank)
        while 11 not in sums[rank]:
            sums[rank] += reduce_anew(groups[rank], tree).unique().tolist()
        assert tree.unique().tolist() == [10**rank]

    victim.send("go")
    running = in_background(in_threads, 2, reduce)
    eventually(lambda: len(sums[0]) > 3)
    time.sleep(random.Random(backend).random() / 50)
    victim.signal(fault)
    running.result(QUICK.dead_after + PROMPT)
    assert sums[0] == sums[1] == [111] * (len(sums[0]) - 1) + [11]

    if fault == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
        await_members(groups, 3)
        assert in_threads(2, lambda r: reduce_anew(groups[r], torch.ones(MIB // 4))[0]) == [102] * 2


def test_survivors_agree_when_the_coordinator_leaves_at_any_moment(club):
    def reduce_until_alone(group):
        sums = []
        while 2 not in sums:
            try:
                sums.append(reduce_anew(group, torch.ones(1)).item())
            except oxcart.Error as error:
                assert "was left" in str(error)
                break
        return sums

    luck, groups = random.Random(0), club.found(3)
    for turn in range(25):
        coordinator, *others = [in_background(reduce_until_alone, group) for group in groups]
        time.sleep(luck.random() / 100)
        groups.pop(0).leave()
        first, second = results(others)
        assert first == second
        assert len(coordinator.result(PATIENCE)) <= first.count(3)
        groups.append(club.join(f"joiner-{turn}"))
        await_members(groups, 3)


def _hold_the_gil(parent, ticket):
    _, group = ticket.join()
    group.wait(2, PATIENCE)
    future = group.all_reduce(torch.ones(1))
    parent.send(group.epoch)
    ctypes.PyDLL(None).sleep(int(2 * QUICK.dead_after))
    return future.result(PATIENCE).item(), group.epoch


def test_a_held_gil_is_not_death(club, start_child):
    group = club.join("own", limits=QUICK, min_size=2)
    child = start_child(_hold_the_gil, club.ticket("busy", limits=QUICK, min_size=2))
    epoch = child.receive()
    assert group.all_reduce(torch.ones(1)).result(PATIENCE) == 2
    assert child.receive() == (2, epoch)


def _serve_as_broker(parent, address):
    with oxcart.Peer("broker", limits=QUICK) as peer:
        oxcart.Broker(peer)
        parent.send(peer.listen(address))
        parent.recv()


@pytest.fixture
def restartable(cleanup, start_child, socket_dir):
    """A club, and a function that starts its broker."""
    address = f"unix://{socket_dir}/broker"

    def start_broker():
        child = start_child(_serve_as_broker, address)
        child.receive()
        return child

    return Club(cleanup, address), start_broker


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_works_on_while_its_broker_dies_and_returns(restartable, backend):
    club, start_broker = restartable
    broker = start_broker()
    groups = club.found(2, backend=backend)
    epoch, members = groups[0].epoch, groups[0].members
    broker.kill()
    assert results([group.all_reduce(torch.ones(1)) for group in groups]) == [2, 2]

    joiner = club.join("joiner", backend=backend)
    with pytest.raises(oxcart.Timeout, match="its broker"):
        joiner.wait(1, MOMENT)
    joiner.leave()
    start_broker()
    eventually(lambda: all("broker" in club.peers[g].stats()["links"] for g in groups))
    time.sleep(5 * MOMENT)
    assert results([group.all_reduce(torch.ones(1)) for group in groups]) == [2, 2]
    assert groups[0].epoch == epoch

    club.join("later", backend=backend).wait(3, PATIENCE)
    await_members(groups, 3)
    assert groups[0].members[:2] == members


def test_members_that_have_never_talked_find_each_other_without_the_broker(restartable):
    club, start_broker = restartable
    broker = start_broker()
    groups = club.found(4)
    broker.kill()
    assert results([group.all_reduce(torch.ones(8)) for group in groups])[0].tolist() == [4] * 8


def _found(parent, ticket):
    _, group = ticket.join()
    group.wait(1, PATIENCE)
    parent.send("founded")
    parent.recv()


def test_waiting_ends_only_once_the_oldest_member_has_answered(club, start_child):
    oldest = start_child(_found, club.ticket("oldest"))
    oldest.receive()
    oldest.signal(signal.SIGSTOP)
    group = club.join("joiner")
    await_members([group], 2)
    with pytest.raises(oxcart.Timeout, match=f"'{club.peer_name('oldest')}' has yet to answer"):
        group.wait(2, MOMENT)
    oldest.signal(signal.SIGCONT)
    group.wait(2, PATIENCE)


def test_a_loss_while_the_broker_is_away_is_mended_when_it_returns(restartable):
    club, start_broker = restartable
    broker = start_broker()
    survivor, lost = club.found(2)
    epoch, future = survivor.epoch, survivor.all_reduce(1)
    broker.kill()
    club.peers[lost].close()
    assert isinstance(future.exception(PATIENCE), oxcart.GroupChanged)
    retried = in_background(reduce_anew, survivor, 1)
    assert is_blocked(retried)
    start_broker()
    assert retried.result(PATIENCE) == 1
    assert survivor.epoch > epoch


def test_what_keeps_a_member_out_is_named(make_peer):
    host = make_peer("broker", token="a" * 16)
    address = host.listen()
    stranger, early = make_peer(token="b" * 16), make_peer(token="a" * 16)
    for peer in (stranger, early):
        peer.connect(address)
    with pytest.raises(oxcart.AuthError):
        oxcart.Group(stranger, "learners").wait(1, PATIENCE)

    group = oxcart.Group(early, "learners")

    def names_the_cause():
        with pytest.raises(oxcart.Timeout) as caught:
            group.wait(1, MOMENT)
        return "the peer has no broker" in str(caught.value)

    eventually(names_the_cause)
    with oxcart.Broker(host):
        with pytest.raises(ValueError, match="already has a broker"):
            oxcart.Broker(host)
        group.wait(1, PATIENCE)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("", {}, ValueError, "1 to 200 bytes"),
        ("g", {"broker": "brokers-*"}, ValueError, "reserved for globs"),
        ("g", {"min_size": 0}, ValueError, "min_size must be at least 1"),
        ("g", {"backend": "mpi"}, ValueError, "backend must be one of"),
        (3, {}, TypeError, "name must be a str"),
    ],
)
def test_bad_arguments(server, name, options, error, message):
    with pytest.raises(error, match=message):
        oxcart.Group(server, name, **options)


def _join_and_leave(parent, club_address, backend):
    peers = [oxcart.Peer() for _ in range(2)]
    counts = []
    for peer in peers:
        peer.connect(club_address)
        peer.submit(peer.name, "nothing").exception()  # A coordinator needs its own link.
    for turn in range(12):
        name = f"{peers[0].name}-{turn}"
        groups = [oxcart.Group(peer, name, min_size=2, backend=backend) for peer in peers]
        results([group.all_reduce(torch.ones(1)) for group in groups])
        for group in groups:
            group.leave()
        counts.append((thread_count(os.getpid()), descriptor_count(os.getpid())))
    threads, descriptors = counts[1]
    eventually(lambda: thread_count(os.getpid()) <= threads)
    eventually(lambda: descriptor_count(os.getpid()) <= descriptors)
    return "flat"


@pytest.mark.parametrize("backend", BACKENDS)
def test_past_epochs_leave_no_threads_or_descriptors(broker_address, start_child, backend):
    assert start_child(_join_and_leave, broker_address, backend).receive(2 * PATIENCE) == "flat"


def _join_while_closing(parent):
    def join(peer):
        with pytest.raises(oxcart.Error, match="is closed"):
            for index in itertools.count():
                oxcart.Broker(peer).close()
                oxcart.Group(peer, str(index), backend="oxcart").leave()

    for turn in range(200):
        peer = oxcart.Peer()
        joining = in_background(join, peer)
        time.sleep(turn % 10 / 5000)
        peer.close()
        joining.result(PATIENCE)
    return "alive"


def test_a_peer_may_close_while_another_thread_joins(start_child):
    assert start_child(_join_while_closing).receive() == "alive"


EXIT_IN_MID_ROUND = """
import sys, oxcart, torch
peers = [oxcart.Peer(), oxcart.Peer()]
for peer in peers:
    peer.connect(sys.argv[1])
groups = [oxcart.Group(peer, peers[0].name, min_size=2, backend="gloo") for peer in peers]
subscription = peers[0].subscribe(peers[1].name, "weights")
futures = [group.all_reduce(torch.ones(1 << 20)) for _ in range(20) for group in groups]
futures[4].result()
"""


def test_exiting_in_mid_round_is_clean(broker_address):
    command = [sys.executable, "-c", EXIT_IN_MID_ROUND, broker_address]
    run = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (run.returncode, run.stderr) == (0, "")


def test_the_broker_command(cleanup):
    command = [sys.executable, "-m", "oxcart", "broker", " 127.0.0.1:0"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    cleanup.callback(process.kill)
    groups = Club(cleanup, process.stdout.readline().split()[-1]).found(2)
    assert results([group.all_reduce(1) for group in groups]) == [2, 2]
    process.terminate()
    assert "has 2 members" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0
