"""Stands for the `examples` folder of the user's moolib checkout.

moolib installs that folder as `moolib.examples`, and its programs import their helpers from there.
"""

import sys
from pathlib import Path


def _find_folder() -> str:
    starts = Path(sys.argv[0]).absolute().parent, Path.cwd()
    above = [folder for start in starts for folder in (start, *start.parents)]
    for folder in (*map(Path, sys.path), *above):
        if (folder / "examples" / "common" / "__init__.py").is_file():
            return str(folder.absolute() / "examples")
    raise ModuleNotFoundError(
        "moolib.examples comes from a checkout of moolib, and no examples/common was found. "
        "Run from within the checkout, or put its root on PYTHONPATH",
        name=__name__,
    )


__path__ = [_find_folder()]
