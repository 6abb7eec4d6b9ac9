"""Trains agents, and draws their curves."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from oxcart._demo.progress import Progress
from oxcart._demo.train import train

ROOT = Path(__file__).parents[1]
BREAKOUT = "--env MinAtar/Breakout-v1 --reward-scale 1 --entropy 0.01 --frames 5e6 --goal 7"
CHECKOUTS = {"today": ROOT, "8fc6d67": ROOT / "build/release"}  # `make compat` builds the second.


def draw_cartpole(path: Path, seeds: list[int]) -> None:
    """Runs the first three programs of docs/rl.md as they stand there, and then the demo."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    page = (ROOT / "docs/rl.md").read_text()
    programs = re.findall(r"^## (.*)(?s:.*?)^```python\n((?s:.*?))^```", page, re.MULTILINE)
    launchers = (), (), ("-m", "torch.distributed.run", "--nproc-per-node=2")
    for (title, program), launcher in zip(programs[:3], launchers, strict=True):
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(program, file=file, flush=True)
            output = subprocess.check_output([sys.executable, *launcher, file.name], text=True)
        points = np.array(re.findall(r"version (\d+): return (\d+)", output), int)
        left.plot(*points.T, label=title)
    for seed in seeds:
        train(progress := Progress(120, keeps_going=False), seed, "127.0.0.1:0")
        right.plot(*(np.array(progress.curve) / [1000, 1]).T, label=f"oxcart demo --seed {seed}")
    left.set(xlabel="version", ylabel="mean return of 100 episodes", ylim=(0, 510))
    right.set(xlabel="thousands of steps")
    left.legend(), right.legend()
    figure.savefig(path, dpi=90)


def race_on_breakout(path: Path, seeds: list[int], seconds: float) -> None:
    """Times whole commands. The plot also shows the seeds that build/breakout has from before."""
    (results := ROOT / "build/breakout").mkdir(exist_ok=True)
    for seed in seeds:
        for name, checkout in CHECKOUTS.items():
            paths = f"{checkout / 'python'}:{os.environ.get('PYTHONPATH', '')}"
            with tempfile.TemporaryDirectory() as folder:
                flags = *BREAKOUT.split(), f"--seed={seed}", f"--seconds={seconds}"
                command = sys.executable, "-m", "examples.impala", *flags, f"--folder={folder}"
                start, variables = time.time(), os.environ | {"PYTHONPATH": paths}
                output = subprocess.check_output(command, cwd=checkout, env=variables, text=True)
                took, verdict = time.time() - start, output.splitlines()[-1]
                lines = Path(folder, "metrics-learner-0.jsonl").read_text().splitlines()
            print(f"seed {seed}  {name:8}{took:6.1f} s in all.  {verdict}", flush=True)
            points = [(row["time"] - start, row["return"]) for row in map(json.loads, lines)]
            (results / f"{name}-{seed}.json").write_text(json.dumps(points))

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for color, name in enumerate(CHECKOUTS):
        for index, file in enumerate(results.glob(f"{name}-*.json")):
            curve = np.array(json.loads(file.read_text()), float).T
            axes.plot(*curve, f"C{color}", linewidth=1, label=None if index else name)
    axes.set(xlabel="seconds", ylabel="mean return of 100 episodes", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.learning_curves", description=__doc__)
    parser.add_argument("--cartpole", type=Path, metavar="PNG", help="the manual's, and the demo")
    parser.add_argument(
        "--breakout", type=Path, metavar="PNG", help="IMPALA, today and as released"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of those curves")
    parser.add_argument("--seconds", type=float, default=600, help="when to give up on Breakout")
    options = parser.parse_args()
    if not options.cartpole and not options.breakout:
        parser.error("give --cartpole or --breakout")
    if options.cartpole:
        draw_cartpole(options.cartpole, options.seeds)
    if options.breakout:
        race_on_breakout(options.breakout, options.seeds, options.seconds)


if __name__ == "__main__":
    main()
