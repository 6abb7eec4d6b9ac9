"""What is particular to links in shared memory."""

import os

import pytest
import torch
from support.compare import assert_same
from support.processes import MIB, descriptor_count, is_in_shared_memory, shared_mappings
from support.service import serve
from support.waiting import eventually

import oxcart

SMALL_ARENA = oxcart.Limits(max_shared_bytes=8 * MIB)


@pytest.fixture
def transport():
    return "shm"


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8)


def test_large_leaves_are_views_of_the_arena_and_small_ones_are_copies(link):
    small, large = link.server.echo([filled(16 * 1024 - 1, 1), filled(16 * 1024, 2)])
    assert not is_in_shared_memory(small)
    assert is_in_shared_memory(large)


def test_keeping_more_than_the_arena_holds_stalls_neither_direction(open_link):
    link = open_link(limits=SMALL_ARENA)
    received = [link.server.full(MIB, value) for value in range(40)]
    for tensor in received:
        link.server.keep(tensor)
    assert 0 < sum(map(is_in_shared_memory, received)) <= 8
    assert_same([received, link.server.kept()], [[filled(MIB, value) for value in range(40)]] * 2)


def test_a_leaf_larger_than_the_arena_streams_through(open_link):
    x = torch.arange(4 * MIB)
    assert_same(open_link(limits=SMALL_ARENA).server.echo(x), x)


def test_arena_space_is_reused_once_its_last_reference_dies(open_link):
    link = open_link(limits=SMALL_ARENA)
    view = link.server.full(MIB, 255)[-4:].numpy()
    hoard = [link.server.full(MIB, 0) for _ in range(12)]
    assert not is_in_shared_memory(hoard[-1])
    del hoard
    for value in range(50):
        eventually(lambda value=value: is_in_shared_memory(link.server.full(3 * MIB, value)))
    assert view.tolist() == [255] * 4


def test_cancelled_calls_give_their_arena_space_back(open_link):
    link = open_link(limits=SMALL_ARENA)
    for _ in range(50):
        link.server.full.submit(MIB, 0).cancel()
    eventually(lambda: is_in_shared_memory(link.server.full(6 * MIB, 0)))


def test_kept_tensors_cost_no_descriptor_or_mapping_each(link):
    def handles():
        return descriptor_count(os.getpid()) + len(shared_mappings(os.getpid()))

    before = handles()
    kept = [link.server.full(32 * 1024, index % 256) for index in range(2000)]
    assert all(map(is_in_shared_memory, kept[::200]))
    assert handles() - before < 20


def test_the_arena_is_unmapped_with_its_last_tensor(link):
    tensor = link.server.full(MIB, 1)
    pointer = tensor.data_ptr()
    link.client.close()
    assert is_in_shared_memory(tensor)
    del tensor
    eventually(lambda: all(pointer not in span for span, _ in shared_mappings(os.getpid())))


def stream_tensors(parent, address):
    client = oxcart.Peer("client")
    client.connect(address)
    x = torch.ones(4 * MIB)
    assert_same(client.call("server", "echo", x), x)
    parent.send(client.stats()["links"]["server"]["transport"])
    while True:
        client.call("server", "echo", x)


def test_killing_both_ends_leaves_nothing_behind_to_hinder_a_restart(start_child, socket_dir):
    address = f"unix://{socket_dir}/socket"
    for _ in range(2):
        server = start_child(serve, address, {})
        server.receive()
        client = start_child(stream_tensors, address)
        assert client.receive() == "shm"
        for process in (server, client):
            # Memory without a name in any file system goes with its last process.
            names = [name for _, name in shared_mappings(process.pid)]
            assert names
            assert all(name.startswith("/memfd:") for name in names)
        client.kill()
        server.kill()
