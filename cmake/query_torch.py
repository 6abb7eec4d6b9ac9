"""Prints, as JSON, where this Python's torch is and which build it is."""

import importlib.util
import json
import runpy
import sys
import warnings
from pathlib import Path

MINIMUM = (2, 11)
NO_TORCH = 3  # The exit status when torch is absent, as opposed to present and unusable.


def main() -> int:
    install = f"{sys.executable} -m pip install 'torch>={MINIMUM[0]}.{MINIMUM[1]}'"
    if importlib.util.find_spec("torch") is None:
        print(f"{sys.executable} has no torch; run: {install}", file=sys.stderr)
        return NO_TORCH

    warnings.simplefilter("ignore")  # Such as torch's about a missing NumPy.
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < MINIMUM:
        print(f"torch {torch.__version__} is too old; run: {install}", file=sys.stderr)
        return 1

    # Run by path, since importing the package needs the extension that is yet to be built.
    check = runpy.run_path(str(Path(__file__).parents[1] / "python/oxcart/_torch_check.py"))
    print(json.dumps({"root": str(Path(torch.__file__).parent), "build": check["torch_build"]()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
