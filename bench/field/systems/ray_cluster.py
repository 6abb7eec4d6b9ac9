"""Starts a Ray cluster on this host."""

import os
import site
import tempfile
from pathlib import Path

import ray


def make_home() -> None:
    """Even with usage statistics off, Ray asks clouds' metadata servers unless it has this file."""
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ["HOME"] = tempfile.mkdtemp()
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


def start() -> str:
    """Call `make_home` first. Returns the address."""
    context = ray.init(
        "local",
        num_gpus=0,
        resources={"TPU": 0},  # Ray asks a metadata server about a TPU too.
        include_dashboard=False,
        log_to_driver=False,
    )
    return str(context.address_info["address"])
