"""Configures and builds CMake projects: Oxcart itself, and the users of it in projects/."""

import json
import os
import shlex
import shutil
from pathlib import Path

import torch
from installing import CHECKOUT, run

PROJECTS = Path(__file__).with_name("projects")
TORCH = Path(torch.__file__).parent
NO_PYTHON = {"CMAKE_DISABLE_FIND_PACKAGE_Python": "ON", "CMAKE_DISABLE_FIND_PACKAGE_Python3": "ON"}


class Project:
    def __init__(self, source, folder):
        self.source = source
        self.folder = folder

    def configure(self, *options, prefixes=(), fails=False, env=None, **variables):
        variables["CMAKE_PREFIX_PATH"] = ";".join(map(str, prefixes))
        options += tuple(f"-D{name}={value}" for name, value in variables.items())
        command = ["cmake", f"-S{self.source}", f"-B{self.folder}", "-GNinja", *options]
        return run(*command, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", fails=fails, env=env)

    def build(self, *targets):
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        run("cmake", "--build", self.folder, jobs, "--target", *(targets or ["all"]))

    def output_of(self, program):
        """Builds and runs it, and returns both of its streams."""
        self.build(program)
        return run("sh", "-c", '"$0" 2>&1', self.folder / program)

    def compiler_for(self, target):
        """The command that compiles the target's sources, without input and output."""
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        command = next(e["command"] for e in entries if f"CMakeFiles/{target}.dir/" in e["command"])
        words = shlex.split(command)
        return words[: words.index("-o")]

    def cache(self):
        lines = (self.folder / "CMakeCache.txt").read_text().splitlines()
        entries = (line.partition("=") for line in lines if line[:1] not in ("", "#", "/"))
        return {key: value for key, _, value in entries}

    def install(self, prefix):
        """Installs somewhere else first, and moves the result to `prefix`."""
        first = prefix.with_name("before-the-move")
        run("cmake", "--install", self.folder, "--prefix", first)
        return first.rename(prefix)


DEVELOPMENT_BUILD = Project(CHECKOUT, CHECKOUT / "build/dev")


def assert_pads(folder, *prefixes):
    """Builds and runs a user of oxcart::batching, and returns its project."""
    plain = Project(PROJECTS / "plain", folder)
    plain.configure(prefixes=prefixes)
    assert plain.output_of("pad") == "[2, 3]\n"
    return plain


def imitate_libtorch(folder, version=torch.__version__):
    """The wheel's files laid out as libtorch's archive is, which has no Python files."""
    package = shutil.copytree(TORCH / "share/cmake", folder / "share/cmake") / "Torch"
    (package / "TorchConfigVersion.cmake").write_text(f'set(PACKAGE_VERSION "{version}")\n')
    for name in ("include", "lib"):
        (folder / name).symlink_to(TORCH / name)
    return folder
