"""IMPALA, unchanged, under the real torchrun, Slurm and Ray, in network namespaces of its own.

It needs root, for Slurm, and a process namespace, with which the daemons end.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import TOKEN, Failure, check, run, wait_for
from network import Network

ROOT = Path(__file__).parents[2]
FRAMES = 10_000
SECONDS = 240

SLURM_CONF = """
ClusterName=trial
SlurmctldHost=node(10.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=node NodeAddr=10.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES
"""


def start(command, log, **variables):
    with log.open("a") as file:
        return subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=os.environ | variables, stdout=file, stderr=file
        )


def flags(folder):
    return "--learners=2", "--record-every=1", f"--frames={FRAMES}", f"--folder={folder}"


def check_run(what, folder, processes):
    statuses = [process.wait(SECONDS) for process in processes]
    histories = [
        {row["version"]: row for row in map(json.loads, file.read_text().splitlines())}
        for file in folder.glob("metrics-*.jsonl")
    ]
    shared = histories[0].keys() & histories[1].keys() if len(histories) == 2 else set()
    holds = (
        not any(statuses)
        and shared
        and all(histories[0][v]["weights"] == histories[1][v]["weights"] for v in shared)
        and max(row["frames"] for rows in histories for row in rows.values()) >= FRAMES
    )
    check(holds, f"{what}: it ends well, and two learners agree at {len(shared)} versions")
    if not holds:
        print((folder / "log").read_text()[-4000:])


def under_torchrun(network, folder):
    """Two hosts with no token, so that the learners reduce on Gloo between them."""
    processes = []
    for rank, host in enumerate("aba"):
        nodes = "--nnodes=3", f"--node-rank={rank}", "--master-addr=10.0.0.1"
        command = sys.executable, "-m", "torch.distributed.run", *nodes, "-m", "examples.impala"
        with network.on(host):
            processes.append(start([*command, *flags(folder), "--insecure"], folder / "log"))
    check_run("torchrun", folder, processes)


def under_slurm(network, folder):
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with network.on("a"):
        log = folder / "daemons"
        daemons = [start(["munged", "-Ff", f"--socket={folder}/munge.socket", *files], log)]
        wait_for("munge", (folder / "munge.socket").exists)
        daemons += [start([daemon, "-D"], log) for daemon in ("slurmctld", "slurmd")]
        wait_for(
            "Slurm's node", lambda: b"idle" in subprocess.run("sinfo", capture_output=True).stdout
        )

        for name, command in {
            "srun": ["srun", "-n3", sys.executable, "-m", "examples.impala"],
            "sbatch": [
                "sbatch",
                "-W",
                "-n3",
                f"-o{folder}/sbatch/log",
                "examples/impala/impala.sbatch",
            ],
        }.items():
            (own := folder / name).mkdir()
            check_run(name, own, [start([*command, *flags(own)], own / "log")])
    for daemon in daemons:
        daemon.terminate()


def under_ray(network, folder):
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    head = "ray", "start", "--head", "--block", "--num-cpus=4", "--include-dashboard=false"
    options = "--disable-usage-stats", "--node-ip-address=10.0.0.1", f"--temp-dir={folder}/ray"
    with network.on("a"):
        cluster = start([*head, *options], folder / "daemons")
        wait_for("Ray", lambda: "runtime started" in (folder / "daemons").read_text())
        command = sys.executable, "-m", "examples.impala.on_ray", "--actors=1", *flags(folder)
        driver = start(command, folder / "log", RAY_ADDRESS="10.0.0.1:6379", OXCART_TOKEN=TOKEN)
    check_run("Ray", folder, [driver])
    cluster.terminate()


LAUNCHERS = {"torchrun": under_torchrun, "slurm": under_slurm, "ray": under_ray}


def main(names):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    os.environ["PYTHONUNBUFFERED"] = "1"
    network = Network()
    network.add_host("a", "10.0.0.1")
    network.add_host("b", "10.0.0.2")
    socket.sethostname("node")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as top:
        Path(top, "hosts").write_text("127.0.0.1 localhost\n10.0.0.1 node\n10.0.0.2 other\n")
        subprocess.run(["mount", "--bind", f"{top}/hosts", "/etc/hosts"], check=True)
        for name in names:
            (folder := Path(top, name)).mkdir()
            try:
                LAUNCHERS[name](network, folder)
            except Failure as failure:
                check(False, f"{failure}\n{(folder / 'daemons').read_text()[-4000:]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LAUNCHERS, action="append")
    names = parser.parse_args().only or LAUNCHERS
    if os.getpid() != 1:
        sys.exit("Run this as `make launchers`: it changes the host's name and /etc/hosts.")
    run(lambda: main(names), 5 * SECONDS)
