"""Gives the layer moolib's name."""

import os
import sys
from pathlib import Path

_SHIM = str(Path(__file__).absolute().parent / "_shim")


def install() -> None:
    """Makes `import moolib` give this layer, here and in the Python processes started from here.

    For those, it adds a folder that holds nothing else to `sys.path` and PYTHONPATH.
    """
    layer = sys.modules["oxcart.moolib"]
    if sys.modules.get("moolib") is not layer:
        for name in [name for name in sys.modules if name.startswith("moolib.")]:
            del sys.modules[name]
        sys.modules["moolib"] = layer
    if _SHIM not in sys.path:
        sys.path.insert(0, _SHIM)
    inherited = os.environ.get("PYTHONPATH", "")
    if _SHIM not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SHIM, inherited]))
