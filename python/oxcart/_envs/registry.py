"""Carries Gymnasium's registry, which this program may have added to, to another process."""

import importlib
import pickle
import sys
import warnings
from contextlib import suppress

from oxcart._processes.pickling import dumps


def pickle_env_specs() -> list[bytes]:
    """A spec that cannot be pickled is left out, since it may never be needed."""
    pickled = []
    if gymnasium := sys.modules.get("gymnasium"):
        for spec in list(gymnasium.registry.values()):
            with suppress(Exception):
                pickled.append(dumps("an env's spec", spec))
    return pickled


def register_env_specs(specs: list[bytes]) -> None:
    if not specs:
        return
    registry = importlib.import_module("gymnasium").registry
    # A package that is imported later registers its envs a second time.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in specs:
        with suppress(Exception):
            spec = pickle.loads(pickled)
            registry[spec.id] = spec
