"""What is missing stops the build at once, with one line; and each layer sees only its own."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from cmake_projects import TORCH
from installing import CHECKOUT, Environment, copy_checkout, only_complaint, run


def configure(folder, *options, python=sys.executable, **how):
    command = ["cmake", f"-S{CHECKOUT}", f"-B{folder}", "-GNinja", f"-DPython_EXECUTABLE={python}"]
    return run(*command, *options, **how)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_no_compiler(tmp_path):
    output = configure(tmp_path, env={"CXX": str(tmp_path / "absent")}, fails=True)
    assert only_complaint(output).endswith("run: sudo apt-get install g++")


def test_compiler_without_cxx20(tmp_path):
    compiler = write_script(tmp_path / "old-c++", 'exec c++ "$@" -std=c++17')
    output = configure(tmp_path / "build", env={"CXX": compiler}, fails=True)
    assert f"{compiler} lacks C++20" in only_complaint(output)


@pytest.mark.parametrize(
    ("hidden", "package"), [("LIBRARY", "libuv1-dev"), ("PACKAGE", "libfmt-dev")]
)
def test_no_library(tmp_path, hidden, package):
    hide = [
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path}/empty",
        f"-DCMAKE_FIND_ROOT_PATH_MODE_{hidden}=ONLY",
    ]
    output = configure(tmp_path, *hide, fails=True)
    assert only_complaint(output).endswith(f"run: sudo apt-get install {package}")


def test_pip_names_what_is_missing(tmp_path):
    environment = Environment.create(tmp_path / "env")
    source = copy_checkout(tmp_path / "source")
    output = environment.pip("install", source, env={"CXX": str(tmp_path / "absent")}, fails=True)
    assert only_complaint(output).endswith("run: sudo apt-get install g++")


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs Debian or Ubuntu")
def test_a_package_that_cannot_be_installed_gives_the_line_that_would(tmp_path):
    for refusing in ("sudo", "apt-get"):
        write_script(tmp_path / refusing, "exit 1")
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    script = CHECKOUT / "scripts/apt-install"
    assert run(script, "dpkg", env=env) == ""
    output = run(script, "dpkg", "absent-package", env=env, fails=True)
    assert only_complaint(output).endswith("run: sudo apt-get install absent-package")


@pytest.fixture(scope="module")
def compile_commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    configure(folder, "-DOXCART_UNITY=OFF", "-DOXCART_LIBTORCH=ON", f"-DTorch_ROOT={TORCH}")
    return json.loads((folder / "compile_commands.json").read_text())


LAYERS = ["base", "rpc", "tree", "batching", "src", "libtorch", "python"]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("header", "layers_that_see_it"),
    [
        ("uv.h", ["rpc", "src", "python"]),
        ("oxcart/rpc/node.h", ["rpc", "src", "python"]),
        ("c10/macros/Macros.h", ["libtorch"]),
        ("Python.h", ["python"]),
        ("pybind11/detail/common.h", ["python"]),
    ],
)
def test_layer_sees_only_what_it_may_use(compile_commands, layer, header, layers_that_see_it):
    entry = next(e for e in compile_commands if Path(e["file"]).is_relative_to(CHECKOUT / layer))
    command = shlex.split(entry["command"])
    preprocess = [*command[: command.index("-o")], "-E", "-o/dev/null", "-xc++", "-"]
    source = f"#include <{header}>\n"
    if layer in layers_that_see_it:
        run(*preprocess, stdin=source)
    else:
        assert "error" in run(*preprocess, stdin=source, fails=True)
