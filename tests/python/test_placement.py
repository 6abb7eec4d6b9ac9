import os
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import PATIENCE

import oxcart

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
SLURM = {
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_NODELIST": "127.0.0.[2,5-9],127.0.0.3",
    "SLURM_STEP_NUM_NODES": "2",
}


def unique():
    """Stands for a job's id or port, so that no other test is in the same job."""
    return str(secrets.randbelow(10**12))


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture
def place(monkeypatch):
    def under(variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            return oxcart.placement()

    return under


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, 0, "127.0.0.1:4411", "127.0.0.1:4411", "127.0.0.1")),
        (
            TORCHRUN | {"MASTER_ADDR": "head", "LOCAL_WORLD_SIZE": "4"},
            (0, 4, 0, "127.0.0.1:PORT", "127.0.0.1:PORT", "127.0.0.1"),
        ),
        (TORCHRUN, (0, 4, 0, "127.0.0.1:PORT", "127.0.0.1:PORT", "127.0.0.1")),
        (
            TORCHRUN | {"MASTER_ADDR": " 127.0.1.1\n"},
            (0, 4, 0, "127.0.1.1:PORT", "0.0.0.0:PORT", "127.0.1.1"),
        ),
        (SLURM, (3, 4, 1, "127.0.0.2:PORT", None, "127.0.0.2")),
        (
            SLURM | TORCHRUN | {"RANK": "2", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"},
            (2, 4, 2, "127.0.0.1:PORT", None, "127.0.0.1"),
        ),
        (
            TORCHRUN | {"OXCART_BROKER": "tcp://127.0.0.1:7000\n"},
            (0, 4, 0, "tcp://127.0.0.1:7000", None, "127.0.0.1"),
        ),
    ],
)
def test_the_variables_of_each_launcher(place, monkeypatch, variables, expected):
    monkeypatch.setattr(
        "oxcart._learning.launch.BrokerPort.publish", lambda *_: None
    )  # Stay on loopback.
    found = place(variables)
    port = str(port_of(found.broker))
    fields = (each.replace("PORT", port) if isinstance(each, str) else each for each in expected)
    assert found == oxcart.Placement(*fields)


def step(job, number, rank, **others):
    own = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": str(number), "SLURM_PROCID": str(rank)}
    return SLURM | {"SLURM_STEP_NUM_NODES": "1"} | own | others


def test_jobs_on_one_host_each_find_their_own_broker(place, cleanup, make_peer):
    stores = [cleanup.enter_context(server) for server in adjacent_servers()]
    job = unique()
    jobs = [
        *(
            [TORCHRUN | {"MASTER_PORT": str(store.getsockname()[1]), "RANK": rank} for rank in "10"]
            for store in stores
        ),
        *([step(job, number, 1), step(job, number, 0)] for number in (0, 1)),
        [step("1" + job, 0, 1), step("1" + job, 0, 0)],
        *([{"SLURM_JOB_ID": task}] * 2 for task in (unique(), unique())),  # An array, with no srun.
    ]
    places = [[place(variables) for variables in ranks] for ranks in jobs]
    for index, (_, first) in enumerate(places):
        broker = make_peer("broker")
        broker.define("job", lambda index=index: index)
        broker.listen(first.serves_broker)
    for index, (other, first) in enumerate(places):
        assert other.broker == first.broker == place(jobs[index][0]).broker
        peer = make_peer()
        peer.connect(other.broker)
        assert peer.call("broker", "job") == index


def _stay_placed(parent, variables):
    os.environ.update(variables)
    found = oxcart.placement()
    parent.send(found.broker)
    if parent.recv() == "listen":
        with socket.create_server(("127.0.0.1", port_of(found.serves_broker))):
            parent.send("listening")
            parent.recv()


def test_a_port_that_something_else_holds_is_passed_over(start_child):
    job = unique()
    child = start_child(_stay_placed, step(job, 0, 0))
    usual = child.receive()
    child.kill()
    with socket.create_server(("127.0.0.1", port_of(usual))):
        second, first = (start_child(_stay_placed, step(job, 0, rank)) for rank in (1, 0))
        assert second.receive() == (broker := first.receive()) != usual
    first.send("listen")
    first.receive()
    second.kill()
    assert start_child(_stay_placed, step(job, 0, 2)).receive() == broker


def test_a_rank_on_another_host_waits_for_its_own_job(monkeypatch):
    from oxcart._learning.broker_port import BrokerPort

    # Two jobs have the same choices. The first is a silent stranger's.
    with socket.create_server(("127.0.0.1", 0)) as stranger, ThreadPoolExecutor() as threads:
        choices = [stranger.getsockname()[1], first := free_pair_of_ports(), first + 1]
        monkeypatch.setattr(BrokerPort, "_choices", lambda *_: choices)
        monkeypatch.setattr("oxcart._learning.broker_port._TRIES_FOR_EACH_CHOICE", 1)
        monkeypatch.setattr("oxcart._learning.broker_port._ANSWER_WITHIN", 0.2)
        monkeypatch.setattr("oxcart._learning.broker_port._WAIT", PATIENCE)
        ours, theirs = BrokerPort(unique()), BrokerPort(unique())
        theirs.publish(1111, "127.0.0.1")
        fetched = threads.submit(ours.fetch, "127.0.0.1")
        ours.publish(2222, "127.0.0.1")
        assert fetched.result() == 2222

        monkeypatch.setattr("oxcart._learning.broker_port._WAIT", 0)
        with pytest.raises(oxcart.Timeout, match="rank 0 of a third has not named"):
            BrokerPort("a third").fetch("127.0.0.1")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0"}, "has not set WORLD_SIZE"),
        (TORCHRUN | {"RANK": "first"}, "RANK must be a whole number, not 'first'"),
        (TORCHRUN | {"RANK": "4"}, "rank 4 of only 4"),
        ({"OXCART_BROKER": "7000"}, "must be host:port"),
    ],
)
def test_bad_variables(monkeypatch, variables, message):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(ValueError, match=message):
        oxcart.placement()


PROGRAM = """
import os, torch, torch.distributed as dist, oxcart

place = oxcart.placement()
if place.serves_broker:
    broker = oxcart.Peer("broker")
    oxcart.Broker(broker)
    broker.listen(place.serves_broker)
peer = oxcart.Peer(f"rank-{place.rank}")
peer.connect(place.broker)
group = oxcart.Group(peer, "all", min_size=place.world_size)

dist.init_process_group("gloo")
future, own = group.all_reduce(torch.tensor(1 + place.rank)), torch.tensor(10)
dist.all_reduce(own)
os.write(1, f"{place.rank} {future.result()} {own}\\n".encode())
dist.barrier()
dist.destroy_process_group()
"""


def adjacent_servers():
    while True:
        first = socket.create_server(("127.0.0.1", 0))
        try:
            return first, socket.create_server(("127.0.0.1", first.getsockname()[1] + 1))
        except OSError:
            first.close()


def free_pair_of_ports():
    first, second = adjacent_servers()
    with first, second:
        return first.getsockname()[1]


def test_under_torchrun_beside_the_default_process_group(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = (
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_pair_of_ports()}",
    )
    command = [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "program.py"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        command, capture_output=True, text=True, env=variables, timeout=5 * PATIENCE
    )
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == ["0 3 20", "1 3 20"]
