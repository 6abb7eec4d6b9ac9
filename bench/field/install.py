"""Installs each rival that fits this environment or has its own, and names the rest."""

import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from bench.field import environments

# Oxcart is built for this torch, and tested with the others.
_KEPT = ("torch", "numpy", "gymnasium", "tensordict")


def _pins(names: Iterable[str]) -> str:
    found = (each for name in names for each in metadata.distributions(name=name))
    # Of two with one name, the first on the path is the one that is imported.
    versions = {each.name: each.version for each in reversed(list(found))}
    return "".join(f"{name}=={version}\n" for name, version in versions.items())


def _reason(output: str) -> str:
    lines = [line.strip() for line in output.splitlines()]
    conflict = [line for line in lines if " depends on " in line or "(constraint)" in line]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    return "; ".join(conflict or errors[-1:] or lines[-1:])


def _install(python: Path, rivals: list[str], kept: Iterable[str]) -> None:
    with tempfile.NamedTemporaryFile("w") as constraints:
        print(_pins(kept), file=constraints, flush=True)
        install = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
        install += ["--only-binary", ":all:", "--constraint", constraints.name]
        for rival in rivals:
            print(f"{rival}: ", end="", flush=True)
            pip = subprocess.run([*install, rival], capture_output=True, text=True)
            reason = _reason(pip.stdout + pip.stderr)
            print(f"would not install: {reason}" if pip.returncode else "installed")


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    groups = project["dependency-groups"]
    _install(Path(sys.executable), groups["rivals"], _KEPT)
    for group, rivals in groups.items():
        if (name := group.removeprefix("rival-")) != group:
            environments.create(name)
            _install(environments.python(name), rivals, kept=())


if __name__ == "__main__":
    main()
