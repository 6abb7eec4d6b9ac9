"""The benchmark runs, and its own checks of the answers hold. No figure is judged here."""

import subprocess
import sys
from pathlib import Path


def test_the_benchmark_reports_every_workload():
    run = subprocess.run(
        [sys.executable, "-m", "bench", "--quick"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert all(title in run.stdout for title in ("noop:", "bulk:", "batched:", "idle:", "growth"))
