"""`oxcart demo`, as a user runs it, and how its agent learns."""

import json
import math
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.processes import is_running
from support.waiting import PATIENCE, eventually
from torch.nn.utils import parameters_to_vector

import oxcart
from oxcart._cli.main import main
from oxcart._demo.actor import ENVS, UNROLL
from oxcart._demo.agent import Agent
from oxcart._demo.progress import Progress
from oxcart._demo.train import ACTORS


class Demo:
    """Runs in a session of its own, which all its descendants share, until it shows progress."""

    def __init__(self, folder, *options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "oxcart", "demo", "--seconds=inf", *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        lines = self.process.stdout
        self.address = next(line for line in lines if "oxcart top" in line).split()[-1]
        self.progress = next(line for line in lines if "steps/s" in line)

    def parents(self):
        """Gives the parent of each process of the session."""
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError, FileNotFoundError):
                _, parent, _, session, *_ = (path / "stat").read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid:
                    found[int(path.name)] = int(parent)
        return found

    def actors(self):
        """The demo's one child forks them."""
        parents = self.parents()
        actors = [pid for pid, parent in parents.items() if parents.get(parent) == self.process.pid]
        assert len(actors) == 4
        return actors

    def finish(self):
        out, err = self.process.stdout.read(), self.process.stderr.read()
        status = self.process.wait()
        eventually(lambda: not any(map(is_running, self.parents())))
        return status, out, err


@pytest.fixture
def start_demo(tmp_path, cleanup):
    def start(*options):
        demo = Demo(tmp_path, *options)
        cleanup.enter_context(demo.process)
        cleanup.callback(demo.process.kill)
        return demo

    return start


@pytest.fixture(autouse=True)
def one_thread(cleanup):
    """As the demo has. More would wait for each other on a loaded machine."""
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)


def test_it_learns_over_shared_memory_and_plots_the_curve(start_demo, tmp_path):
    demo = start_demo()
    assert all(part in demo.progress for part in ("over shm ", "mean batch", "return"))
    status, out, err = demo.finish()
    assert (status, err) == (0, "")
    assert "Learned" in out
    assert (tmp_path / "oxcart-demo.png").read_bytes().startswith(b"\x89PNG")


def test_it_fails_if_it_does_not_learn_in_time(tmp_path, capfd, caplog):
    assert main(["demo", "--seconds=0.1", f"--plot={tmp_path}/curve.png"]) == 1
    out, err = capfd.readouterr()
    assert "Did not learn" in out
    assert (err, caplog.text) == ("", "")


def test_top_attaches_and_ctrl_c_leaves_no_process_and_no_traceback(start_demo, capsys):
    demo = start_demo("--keep-going")
    assert main(["top", demo.address, "--json", f"--timeout={PATIENCE}"]) == 0
    stats = json.loads(capsys.readouterr().out)
    assert (stats["name"], set(stats["functions"])) == ("learner", {"act", "unroll"})
    os.killpg(demo.process.pid, signal.SIGINT)
    status, _, err = demo.finish()
    assert (status, err.strip()) == (130, "Interrupted.")


def test_a_killed_actor_ends_the_run_with_the_reason(start_demo):
    demo = start_demo("--keep-going")
    os.kill(demo.actors()[0], signal.SIGKILL)
    status, _, err = demo.finish()
    assert status == 1
    assert all(line.endswith("was killed by signal 9") for line in err.splitlines())
    (reason,) = (line for line in err.splitlines() if line.startswith("oxcart: "))
    assert reason.startswith("oxcart: the call to 'run'")


@pytest.mark.parametrize(
    "option", ["--seed=-1", "--seed=x", "--seconds=0", "--seconds=nan", "--plot=absent/curve.png"]
)
def test_a_bad_option_is_refused_before_training(option, capsys):
    with pytest.raises(SystemExit):
        main(["demo", option])
    assert repr(option.partition("=")[2]) in capsys.readouterr().err


def test_the_return_climbs_to_the_goal_and_never_collapses():
    """Each batch waits while two others are learned from, as it does behind four actors."""
    torch.manual_seed(0)
    agent, progress = Agent(), Progress(math.inf, keeps_going=False)
    batches = oxcart.Batcher(ENVS, dim=1)
    stats = {"links": {}, "functions": {"act": {"mean_batch_size": 0}}}
    options = {"length": UNROLL, "vectorized": True, "num_workers": 1, "seed": 0}
    with oxcart.Rollout("CartPole-v1", ACTORS * ENVS, agent.act, **options) as rollout:
        while not progress.is_over():
            assert progress.steps < 500_000
            if len(batches) <= 2:
                batches.cat(next(rollout))
            agent.learn(batch := batches.get())
            progress.add(batch, stats)
    means = torch.tensor(progress.curve)[:, 1]
    assert (means.cummax(0).values - means).max() < 40


def test_the_optimizer_never_writes_the_weights_that_are_served():
    agent = Agent()
    with oxcart.Rollout("CartPole-v1", 4, agent.act, length=4, vectorized=True) as rollout:
        for _ in range(2):
            served, before = agent.served, parameters_to_vector(agent.served.parameters())
            agent.learn(next(rollout))
            assert torch.equal(parameters_to_vector(served.parameters()), before)
            assert not torch.equal(parameters_to_vector(agent.served.parameters()), before)
