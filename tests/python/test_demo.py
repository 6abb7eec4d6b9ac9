"""`oxcart demo`, as a user runs it, and its V-trace."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.processes import is_running
from support.waiting import PATIENCE

from oxcart._cli.main import main
from oxcart._demo.vtrace import vtrace


class Demo:
    """Runs in a process group of its own, as under a shell, until it first shows progress."""

    def __init__(self, folder, *options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "oxcart", "demo", *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self.address = next(line for line in self.process.stdout if "oxcart top" in line).split()[
            -1
        ]
        self.progress = next(line for line in self.process.stdout if "steps/s" in line)
        self.actors = [pid for pid in all_processes() if self._is_actor(pid)]
        assert len(self.actors) == 4

    def _is_actor(self, pid):
        """The demo's group has its own process, its one child, and the actors that this forks."""
        with suppress(ProcessLookupError, FileNotFoundError):
            parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            return self.process.pid not in (pid, parent) and os.getpgid(pid) == self.process.pid

    def finish(self):
        out, err = self.process.communicate(timeout=6 * PATIENCE)
        assert not any(map(is_running, self.actors))
        return self.process.returncode, out, err


def all_processes():
    return [int(path.name) for path in Path("/proc").glob("[0-9]*")]


@pytest.fixture
def start_demo(tmp_path, cleanup):
    def start(*options):
        demo = Demo(tmp_path, *options)
        cleanup.callback(demo.process.kill)
        return demo

    return start


def test_it_learns_over_shared_memory_and_plots_the_curve(start_demo, tmp_path):
    demo = start_demo()
    assert all(part in demo.progress for part in ("over shm ", "mean batch", "return"))
    status, out, err = demo.finish()
    assert (status, err) == (0, "")
    assert "Learned" in out
    assert (tmp_path / "oxcart-demo.png").read_bytes().startswith(b"\x89PNG")


def test_it_fails_if_it_does_not_learn_in_time(tmp_path):
    command = [sys.executable, "-m", "oxcart", "demo", "--seconds", "0.1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (1, "")
    assert "Did not learn" in run.stdout


def test_top_attaches_and_ctrl_c_leaves_no_process_and_no_traceback(start_demo, capsys):
    demo = start_demo("--keep-going")
    assert main(["top", demo.address, "--json", f"--timeout={PATIENCE}"]) == 0
    stats = json.loads(capsys.readouterr().out)
    assert (stats["name"], set(stats["functions"])) == ("learner", {"act", "unroll"})
    os.killpg(demo.process.pid, signal.SIGINT)
    status, _, err = demo.finish()
    assert (status, err.strip()) == (130, "Interrupted.")


def test_a_killed_actor_ends_the_run_with_the_reason(start_demo):
    demo = start_demo()
    os.kill(demo.actors[0], signal.SIGKILL)
    status, _, err = demo.finish()
    assert status == 1
    (reason,) = (line for line in err.splitlines() if not line.endswith("killed by signal 9"))
    assert reason.startswith("oxcart: the call to 'run'")


@pytest.mark.parametrize(
    "option", ["--seed=-1", "--seed=x", "--seconds=0", "--seconds=nan", "--plot=absent/curve.png"]
)
def test_a_bad_option_is_refused_before_training(option, capsys):
    with pytest.raises(SystemExit):
        main(["demo", option])
    assert repr(option.partition("=")[2]) in capsys.readouterr().err


def test_vtrace_equals_the_sum_that_defines_it():
    generator = torch.Generator().manual_seed(0)
    ratios, rewards, values, luck = 2 * torch.rand(4, 7, 3, generator=generator)
    discounts, bootstrap = 0.9 * (luck > 0.4), torch.rand(3, generator=generator)
    targets, advantages = vtrace(
        ratios=ratios, rewards=rewards, discounts=discounts, values=values, bootstrap=bootstrap
    )
    clipped, all_values = ratios.clamp(max=1), torch.cat([values, bootstrap[None]])
    deltas = clipped * (rewards + discounts * all_values[1:] - values)
    expected = [
        all_values[s] + sum((discounts * clipped)[s:t].prod(0) * deltas[t] for t in range(s, 7))
        for s in range(8)
    ]
    torch.testing.assert_close(targets, torch.stack(expected[:-1]))
    torch.testing.assert_close(
        advantages, clipped * (rewards + discounts * torch.stack(expected[1:]) - values)
    )
