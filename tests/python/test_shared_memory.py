"""What is particular to links in shared memory."""

import ctypes
import mmap
import os
from pathlib import Path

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


def backed_bytes(addresses):
    pages = ctypes.create_string_buffer(len(addresses) // mmap.PAGESIZE)
    start, size = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    assert ctypes.CDLL(None).mincore(start, size, pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


def test_an_ended_link_keeps_only_the_memory_of_the_tensors_still_held(link):
    dropped, small, large = (link.server.full(size, 7) for size in (8 * MIB, 20_000, 4 * MIB))
    (arena,) = (span for span, _ in shared_mappings(os.getpid()) if small.data_ptr() in span)
    del dropped
    assert backed_bytes(arena) > 4 * MIB
    link.client.close()
    eventually(lambda: backed_bytes(arena) < 5 * MIB)
    assert_same(large, filled(4 * MIB, 7))
    del large
    eventually(lambda: backed_bytes(arena) < MIB)
    assert_same(small, filled(20_000, 7))


def fork_with_received_tensors(_parent):
    size = 20_000  # Too small for OpenMP, whose threads a forked child would wait for.
    with oxcart.Peer("server") as server, oxcart.Peer() as client:
        server.define("full", lambda value: filled(size, value))
        client.connect(server.listen())
        freed, changed = (client.call("server", "full", 1) for _ in range(2))
        assert is_in_shared_memory(freed)
        wait_end, go_end = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(go_end)
            os.read(wait_end, 1)
            changed.add_(1)
            os._exit(int(freed.max()))
        place = freed.data_ptr()
        del freed
        eventually(lambda: client.call("server", "full", 9).data_ptr() == place)
        os.close(go_end)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), int(changed.max())


def test_a_forked_child_has_its_own_copies_of_received_tensors(start_child):
    assert start_child(fork_with_received_tensors).receive() == (1, 1)


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) * 1024


def fork_loaders(_parent, closes_first):
    """Returns the MiB of each child that no other process shares."""
    torch.set_num_threads(1)
    with oxcart.Peer("server") as server, oxcart.Peer() as client:
        server.define("full", lambda value: filled(4 * MIB, value))
        client.connect(server.listen())
        kept = [client.call("server", "full", value) for value in range(16)]
        if closes_first:
            client.close()
        costs = []
        for _ in range(2):
            if (pid := os.fork()) == 0:
                is_intact = all(int(x.min()) == int(x.max()) == i for i, x in enumerate(kept))
                cost = private_bytes() // MIB
                kept[0].add_(1)
                os._exit(cost if is_intact else 255)
            costs.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        assert_same(kept, [filled(4 * MIB, value) for value in range(16)])
        assert closes_first or is_in_shared_memory(client.call("server", "full", 1))
        return costs


@pytest.mark.parametrize("closes_first", [False, True])
def test_forked_children_share_the_pages_of_tensors_that_are_kept(start_child, closes_first):
    assert all(0 <= cost < 24 for cost in start_child(fork_loaders, closes_first).receive())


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
