"""The benchmark runs, and its own checks of the answers hold. No figure is judged here."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("command", "titles"),
    [
        (
            ["bench"],
            ["noop:", "C++", "bulk:", "batched:", "encryption", "beside", "idle:", "growth"],
        ),
        (["bench.ragged"], ["\npad:", "unpad:"]),
        (["bench.state"], ["sessions:", "streams:", "one stalled", "async handlers:"]),
        (["bench.replay"], ["left out:", "priorities:", "frames:", "by capacity", "beside a save"]),
        (["bench.busy_worker", "--device=cpu"], ["% busy"]),
        (["bench.learning"], ["all-reduce", "CartPoles", "agreeing"]),
        (["bench.rollouts"], ["bare envs", "two loops", "workers", "central", "pool"]),
        (["bench.policy"], ["8 blocking", "Poisson", "bursts", "costly"]),
        (["bench.overload"], ["plain:", "batched:", "a refusal takes"]),
        (["bench.spinning"], ["4 servers", "7 callers", "batched model"]),
        (["bench.scale"], ["idle links", "each link takes", "each batched call", "TCP"]),
        (["bench.curves"], ["by bytes", "given", "by leaves", "by blocking callers"]),
    ],
    ids=[
        "calls",
        "ragged",
        "state",
        "replay",
        "busy-worker",
        "learning",
        "rollouts",
        "policy",
        "overload",
        "spinning",
        "scale",
        "curves",
    ],
)
def test_a_benchmark_reports_every_workload(command, titles):
    run = subprocess.run(
        [sys.executable, "-m", *command, "--quick"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert all(title in run.stdout for title in titles)


def test_the_replay_benchmark_finds_torchrl_in_its_own_environment(tmp_path):
    program = f"""
import sys
from bench import replay
from bench.field import environments

sys.prefix = {str(tmp_path)!r}
assert replay._interpreters(None)["torchrl"] is None
environments.create("torchrl")
installed = environments.packages("torchrl") / "torchrl-0.15.dist-info"
installed.mkdir()
(installed / "METADATA").write_text("Name: torchrl\\nVersion: 0.15")
print(replay._interpreters(None)["torchrl"])
"""
    command = [sys.executable, "-c", program]
    found = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert found.strip() == str(tmp_path / "rivals/torchrl/bin/python")
