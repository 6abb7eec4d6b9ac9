import os
import socket
import subprocess
import sys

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


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, 0, "127.0.0.1:4411", "127.0.0.1:4411", "127.0.0.1")),
        (
            TORCHRUN | {"LOCAL_WORLD_SIZE": "4"},
            (0, 4, 0, "127.0.0.1:29501", "127.0.0.1:29501", "127.0.0.1"),
        ),
        (
            TORCHRUN | {"MASTER_ADDR": " 127.0.1.1\n"},
            (0, 4, 0, "127.0.1.1:29501", "0.0.0.0:29501", "127.0.1.1"),
        ),
        (SLURM, (3, 4, 1, "127.0.0.2:24567", None, "127.0.0.2")),
        (
            SLURM | TORCHRUN | {"RANK": "2", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"},
            (2, 4, 2, "127.0.0.1:29501", None, "127.0.0.1"),
        ),
        (
            TORCHRUN | {"OXCART_BROKER": "tcp://127.0.0.1:7000\n"},
            (0, 4, 0, "tcp://127.0.0.1:7000", None, "127.0.0.1"),
        ),
    ],
)
def test_the_variables_of_each_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert oxcart.placement() == oxcart.Placement(*expected)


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


def free_pair_of_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
            port = first.getsockname()[1]
            if second.connect_ex(("127.0.0.1", port + 1)):
                return port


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
