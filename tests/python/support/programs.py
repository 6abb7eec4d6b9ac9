"""Runs a function of a file in a new interpreter, which has imported nothing of the test's."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from support.waiting import PATIENCE

REQUIRED = "oxcart", "numpy", "cloudpickle"


def make_bare_site(folder):
    """Fills `folder` with the required packages, and no others."""
    for name in REQUIRED:
        (folder / name).symlink_to(Path(importlib.import_module(name).__file__).parent)
    return folder


def run_program(file, function, *arguments, site=None):
    """With `site`, that folder and the standard library are all that it can import."""
    path = Path(__file__).with_name(f"{file}.py")
    flags = ["-S"] if site else []
    done = subprocess.run(
        [sys.executable, *flags, "-P", str(path), function, *arguments],
        env={**os.environ, "PYTHONPATH": str(site)} if site else None,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
