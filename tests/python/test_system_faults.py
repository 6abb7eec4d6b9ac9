"""System calls that misbehave. Scenarios run in a process with support/faults.cc preloaded."""

import ctypes
import os
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.compare import assert_same
from support.links import listen_address, transport_between, transport_option
from support.processes import FRESH, MIB, Child, is_in_shared_memory
from support.random_trees import random_tree
from support.waiting import PATIENCE, eventually, results

import oxcart


def run_scenarios(parent):
    faults = ctypes.CDLL(None)
    while True:
        scenario, args = parent.recv()
        faults.reset_faults()
        scenario(faults, *args)
        parent.send(faults.faults_injected())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs `scenario(faults, *args)`, and checks that a fault did strike."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).parent / "support" / "faults.cc"
    compiler = os.environ.get("CXX", "c++").split()
    flags = ["-std=c++20", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    subprocess.run([*compiler, *flags, source, "-o", library, "-ldl"], check=True)
    child = None

    def run(scenario, *args):
        nonlocal child
        if child is None:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("LD_PRELOAD", str(library))
                child = Child(run_scenarios, context=FRESH)
        child.send((scenario, args))
        try:
            injected = child.receive(2 * PATIENCE)
        except BaseException:
            child.kill()
            child = None
            raise
        assert injected > 0

    yield run
    if child is not None:
        child.kill()


@contextmanager
def echo_link(address="127.0.0.1:0", **options):
    with oxcart.Peer("server") as server, oxcart.Peer(timeout=PATIENCE, **options) as client:
        server.define("echo", lambda tree: tree)
        client.connect(server.listen(address))
        yield client, client.remote("server").echo


def trickle(faults, transport, directory):
    faults.limit_transfers(7)
    rng = random.Random(0)
    trees = [torch.arange(20_000), *(random_tree(rng, depth=2) for _ in range(20))]
    address = listen_address(transport, directory)
    with echo_link(address, transport=transport_option(transport)) as (client, echo):
        assert_same(echo(trees[0]), trees[0])
        assert_same(results([echo.submit(tree) for tree in trees]), trees)
        assert transport_between(client, "server") == transport


def test_sockets_that_move_seven_bytes_at_a_time_lose_nothing(run, transport, socket_dir):
    run(trickle, transport, socket_dir)


def unreachable_network(faults):
    with echo_link() as (client, echo), oxcart.Peer("far") as far:
        far.define("echo", lambda tree: tree)
        address = far.listen()
        faults.make_unreachable(int(address.rpartition(":")[2]))
        client.connect(address)

        def fails_alone():
            doomed = client.remote("far", timeout=0.1).echo.submit(0)
            while not doomed.done():
                assert echo(1) == 1
            assert type(doomed.exception()) is oxcart.Timeout
            return all(part in str(doomed.exception()) for part in (address, "unreachable"))

        eventually(fails_alone)
        faults.make_unreachable(-1)
        assert client.call("far", "echo", 2) == 2


def test_an_unreachable_network_fails_only_the_calls_that_need_it(run):
    run(unreachable_network)


def full_after_linking(faults):
    x = torch.arange(100 * MIB // 8)
    with echo_link() as (client, echo):
        assert is_in_shared_memory(echo(x[:MIB]))
        faults.fill_shared_memory()
        reply = echo(x)
        assert torch.equal(reply, x)
        assert not is_in_shared_memory(reply)
        assert transport_between(client, "server") == "shm"


def test_a_tensor_that_shared_memory_has_no_room_for_still_arrives(run):
    run(full_after_linking)


def unavailable_from_the_start(faults, fault):
    getattr(faults, fault)()
    with echo_link() as (client, echo):
        assert_same(echo(torch.arange(MIB)), torch.arange(MIB))
        assert transport_between(client, "server") in ("tcp", "unix")


@pytest.mark.parametrize(
    "fault", ["fill_shared_memory", "forbid_memfd", "drop_every_second_descriptor"]
)
def test_a_link_stays_on_a_socket_without_shared_memory(run, fault):
    run(unavailable_from_the_start, fault)
