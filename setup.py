"""Builds the extension with CMake. The package's metadata is in pyproject.toml."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).parent.resolve()
EXTENSION = "oxcart._core"


class CMakeBuild(build_ext):
    def run(self) -> None:
        package_dir = Path(self.get_ext_fullpath(EXTENSION)).parent.resolve()
        cpu_count = runpy.run_path(str(SOURCE / "python/oxcart/_cpus.py"))["cpu_count"]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(cpu_count())
        # A new folder each time, so that nothing found for an earlier environment lingers.
        # It lies beside build/dev, which lets ccache share objects with `make build`.
        (SOURCE / "build").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="pip-", dir=SOURCE / "build") as build_dir:
            cmake(
                f"-S{SOURCE}",
                f"-B{build_dir}",
                "-GNinja",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-DOXCART_PACKAGE_DIR={package_dir}",
                "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
            )
            cmake("--build", build_dir, "--parallel", jobs)


def cmake(*arguments: str) -> None:
    if subprocess.run(["cmake", *arguments]).returncode != 0:
        sys.exit(1)  # CMake has given the reason, and a traceback would bury it.


setup(
    # The Makefile builds the extension itself, incrementally.
    ext_modules=[] if os.environ.get("OXCART_SKIP_EXTENSION") else [Extension(EXTENSION, [])],
    cmdclass={"build_ext": CMakeBuild},
)
