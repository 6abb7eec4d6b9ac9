"""setuptools' build backend, made to build against the torch that the user already has.

pip hides the user's packages from a build. Naming torch as a build requirement would download a
second one, and compile against that in place of the one that will be loaded.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

from setuptools import build_meta
from setuptools.build_meta import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

SOURCE = Path(__file__).resolve().parents[1]
NO_TORCH = 3  # An exit status of query_torch.py.

P = ParamSpec("P")


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if _query_users_torch() is not None:
        return []
    _check_system()  # Before a download of gigabytes, not after it.
    # The same requirement as the package's own, so that pip picks the same torch for both.
    return ["torch>=2.11"]


def _with_users_torch(hook: Callable[P, str]) -> Callable[P, str]:
    def build(*args: P.args, **kwargs: P.kwargs) -> str:
        if importlib.util.find_spec("torch") is None and (torch_json := _query_users_torch()):
            os.environ["OXCART_TORCH_JSON"] = torch_json  # Read by cmake/Python.cmake.
        return hook(*args, **kwargs)

    return build


get_requires_for_build_editable = get_requires_for_build_wheel
build_wheel = _with_users_torch(build_meta.build_wheel)
build_editable = _with_users_torch(build_meta.build_editable)


def _query_users_torch() -> str | None:
    """Describes the torch that the installer's own Python sees, or returns None if it has none.

    The installer is the parent process. Its interpreter, started the way that it was, sees the
    user's packages under either of pip's kinds of isolation.
    """
    installer = Path("/proc", str(os.getppid()))
    python = _read_strings(installer / "cmdline")[0]
    if not Path(python).name.startswith("python"):
        return None
    variables = (entry.partition("=") for entry in _read_strings(installer / "environ") if entry)
    query = subprocess.run(
        [python, SOURCE / "cmake/query_torch.py"],
        cwd=installer / "cwd",
        env={name: value for name, _, value in variables},
        capture_output=True,
        text=True,
    )
    if query.returncode == NO_TORCH:
        return None
    if query.returncode != 0:
        sys.exit(f"oxcart: {query.stderr.strip()}")
    return query.stdout


def _read_strings(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")


def _check_system() -> None:
    """Stops if the compiler or a system library is missing. CMake prints which."""
    with tempfile.TemporaryDirectory() as build_dir:
        configure = ["cmake", f"-S{SOURCE}", f"-B{build_dir}", "-GNinja", "-DOXCART_RPC_ONLY=ON"]
        if subprocess.run(configure).returncode != 0:
            sys.exit(1)
