"""Environments for rivals whose requirements conflict with the project's.

Each lies inside the project's environment, and takes from it every package that it does not have
itself, so that most need no second torch.
"""

import site
import sys
import sysconfig
import venv
from pathlib import Path


def _folder(name: str) -> Path:
    return Path(sys.prefix, "rivals", name)


def python(name: str) -> Path:
    return _folder(name) / "bin/python"


def packages(name: str) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(_folder(name))}))


def create(name: str) -> None:
    venv.create(_folder(name), symlinks=True)
    # Unlike a bare path, this follows the project's own .pth files, as its editable install needs.
    lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages(name) / "project.pth").write_text("".join(lines))
