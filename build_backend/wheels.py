"""Builds a self-contained wheel in dist/ for each Python that is named, or else is installed.

`make wheels` runs it, in the root of the checkout.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import build_meta

OLDEST = 11


def installed_pythons() -> list[str]:
    """One interpreter of each supported version, from PATH or from pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found: dict[int, str] = {}
    for folder in (*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin"))):
        for path in folder.glob("python3.*"):
            match = re.fullmatch(r"python3\.(\d+)", path.name)
            # pyenv's shims exist for versions that are not selected too, and then fail.
            if match and int(match[1]) >= OLDEST and folder != pyenv / "shims":
                found.setdefault(int(match[1]), str(path))
    return [found[version] for version in sorted(found)]


def build(sdist: Path, python: str) -> None:
    tools = Path(sys.executable).parent  # auditwheel runs the patchelf that lies beside it.
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
        subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={folder}", sdist], check=True)
        (wheel,) = Path(folder).iterdir()
        repair = [sys.executable, "-m", "auditwheel", "repair", f"--wheel-dir={sdist.parent}"]
        subprocess.run([*repair, wheel], check=True, env=environment)


def main() -> None:
    pythons = [shutil.which(name) or name for name in sys.argv[1:]] or installed_pythons()
    # A wheel that is built in the checkout would include what earlier builds left there.
    sdist = Path("dist", build_meta.build_sdist("dist"))
    try:
        for python in pythons:
            build(sdist, python)
    except subprocess.CalledProcessError:
        sys.exit(1)  # The command has given the reason.


if __name__ == "__main__":
    main()
