"""A run's one checkpoint, which is replaced whole or not at all."""

import os
import tempfile
from contextlib import suppress
from typing import Any

import torch

import oxcart

from .options import Options

FORMAT = 1
NAME = "checkpoint.pt"


def save(options: Options, accumulator: oxcart.Accumulator) -> None:
    state = {"format": FORMAT, "env": options.env, "accumulator": accumulator.state_dict()}
    # Those of learners that were killed or frozen in a save. One that wakes then replaces nothing.
    for stale in options.folder.glob("*.partial"):
        stale.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile(dir=options.folder, suffix=".partial", delete=False) as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        os.replace(file.name, options.folder / NAME)


def read(options: Options) -> Any:
    """Returns the accumulator's state, or None if there is none yet."""
    path = options.folder / NAME
    if not path.exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        found, env = state["format"], state["env"]
    except Exception as error:
        raise ValueError(f"{path} is no checkpoint of this program: {error}") from error
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this program reads {FORMAT}")
    if env != options.env:
        raise ValueError(f"{path} is for {env!r}, not {options.env!r}; name another --folder")
    return state["accumulator"]
