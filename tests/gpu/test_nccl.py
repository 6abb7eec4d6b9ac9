"""NCCL among members that join in any order, share a GPU, stall or die."""

import os
import socket
import subprocess
import sys
import time
import types
from contextlib import ExitStack
from datetime import timedelta

import fake_nccl
import pytest
import torch

import oxcart
from oxcart._learning import nccl, process_groups

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def join(cuda):
    """Adds a member, and returns its peer and group once it has joined."""
    with ExitStack() as stack:
        broker = stack.enter_context(oxcart.Peer("broker"))
        oxcart.Broker(broker)
        address, groups = broker.listen(), []

        def add(timeout=60):
            peer = stack.enter_context(oxcart.Peer(timeout=timeout))
            peer.connect(address)
            groups.append(oxcart.Group(peer, "g"))
            for group in groups:
                group.wait(len(groups), 60)
            return peer, groups[-1]

        add.address = address
        yield add


@pytest.fixture
def made(fake):
    fake_nccl.made.clear()
    return fake_nccl.made


@pytest.fixture
def stuck(made, join, monkeypatch):
    """Two members' peers and futures, in the middle of a reduction that never completes."""

    def start(timeout=60):
        monkeypatch.setattr(fake_nccl.ProcessGroupNCCL, "is_stuck", True)
        peers, groups = zip(join(timeout), join(timeout), strict=True)
        futures = start_sums(groups, [0, 1])
        eventually(lambda: sum(group.started for group in made) == 2)
        return peers, futures

    return start


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def start_sums(groups, gpus):
    return [
        group.all_reduce(torch.ones(3, device=f"cuda:{gpu}"))
        for group, gpu in zip(groups, gpus, strict=True)
    ]


def assert_sums(groups, gpus):
    for future, gpu in zip(start_sums(groups, gpus), gpus, strict=True):
        assert future.result().device.index == gpu
        assert future.result().tolist() == [len(groups)] * 3


def test_a_members_gpu_is_that_of_its_tensors_and_not_its_rank(join, second_gpu):
    groups = [join()[1], join()[1]]
    assert_sums(groups, [1, 0])
    assert_sums(groups, [0, 1])


def test_a_torch_that_takes_no_device_id_is_not_given_one(join, made, monkeypatch):
    def older(store, rank, size, options):
        return fake_nccl.ProcessGroupNCCL(store, rank, size, options)

    older.Options = fake_nccl.ProcessGroupNCCL.Options
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", older)
    assert_sums([join()[1], join()[1]], [0, 1])
    assert len(made) == 2


def test_members_on_one_gpu_reduce_on_the_ring(join):
    assert_sums([join()[1], join()[1]], [0, 0])


def test_no_gpus_are_compared_beside_a_member_of_the_first_release(made, cuda):
    sent = []
    communicator = types.SimpleNamespace(
        rank=0,
        size=1,
        host=lambda: "127.0.0.1",
        is_extended=lambda: False,
        tell_others=lambda label, _: sent.append(label),
    )
    assert process_groups.Backend({"cuda": "nccl"}, 60, communicator)(torch.ones(1).to(cuda), "sum")
    assert sent == ["nccl/id", "nccl/gpu/0"]  # The fake NCCL's own.


def test_the_group_has_the_peers_timeout_and_no_deadly_watchdog(join, made, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As torchrun sets it.
    before = dict(os.environ)
    assert_sums([join(50)[1], join(50)[1]], [0, 1])
    assert [group.options._timeout for group in made] == [timedelta(seconds=50)] * 2
    assert [group.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] for group in made] == ["0", "0"]
    assert dict(os.environ) == before


def test_a_group_ends_with_its_epoch(join, made):
    groups = [join()[1], join()[1]]
    assert_sums(groups, [0, 1])
    assert not any(group.is_aborted for group in made)
    groups[1].leave()
    eventually(lambda: all(group.is_aborted for group in made))


def test_a_departure_ends_a_stuck_reduction(stuck, made):
    peers, futures = stuck()
    peers[1].close()
    with pytest.raises(oxcart.GroupChanged):
        futures[0].result()
    eventually(lambda: all(group.is_aborted for group in made))


def test_an_error_of_nccl_starts_a_new_epoch(stuck, made):
    _, futures = stuck()
    made[0].error = "COMM_ERROR"
    for future in futures:
        with pytest.raises(oxcart.GroupChanged):
            future.result()


def test_a_stuck_reduction_times_out(stuck, made):
    _, futures = stuck(timeout=3)
    for future in futures:
        with pytest.raises(oxcart.Error):
            future.result()
    eventually(lambda: all(group.is_aborted for group in made))


@pytest.mark.parametrize(
    ("host", "chosen", "expected"),
    [("10.1.2.3", None, "=eth7"), ("10.1.2.3", "ib0", "ib0"), ("127.0.0.1", None, None)],
)
def test_nccl_is_told_the_interface_of_the_members_address(
    made, cuda, monkeypatch, host, chosen, expected
):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": chosen} if chosen else {})
    monkeypatch.setattr(nccl, "interface_of", {"10.1.2.3": "eth7", "127.0.0.1": "lo"}.get)
    nccl.NcclGroup(torch.distributed.HashStore(), 0, 1, cuda, host, 60)
    assert made[0].environment.get("NCCL_SOCKET_IFNAME") == expected


def test_an_address_names_its_interface():
    assert nccl.interface_of("127.0.0.1") == socket.if_indextoname(1)
    assert nccl.interface_of("192.0.2.255") is None


_MEMBER = """
import sys, oxcart, torch
peer = oxcart.Peer(timeout=60)
peer.connect(sys.argv[1])
group = oxcart.Group(peer, "g", min_size=2)
while True:
    group.all_reduce(torch.ones(1 << 26, device="cuda:1")).result()
"""


def test_a_member_survives_the_death_of_another(join, second_gpu, not_fake):
    _, group = join()
    ones = torch.ones(1 << 26, device="cuda:0")
    with subprocess.Popen([sys.executable, "-c", _MEMBER, join.address]) as other:
        try:
            group.wait(2, 60)
            assert group.all_reduce(ones).result()[0] == 2
            futures = [group.all_reduce(ones) for _ in range(20)]
            futures[0].result()
        finally:
            other.kill()
    with pytest.raises(oxcart.GroupChanged):
        futures[-1].result()
    eventually(lambda: len(group.members) == 1)
    assert group.all_reduce(ones).result()[0] == 1
