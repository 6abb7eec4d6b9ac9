"""What is missing stops the build at once, with one line; and each layer sees only its own."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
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


def test_python_without_torch(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    line = only_complaint(configure(tmp_path / "build", python=python, fails=True))
    assert line == f"oxcart: {python} has no torch; run: {python} -m pip install 'torch>=2.11'"


def test_pip_stops_at_an_old_torch_instead_of_replacing_it(tmp_path):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/torch.py").write_text("__version__ = '2.9.1+cpu'")
    environment = Environment.create(tmp_path / "env")
    environment.add_to_path(tmp_path / "packages")
    output = environment.pip("install", copy_checkout(tmp_path / "source"), fails=True)
    assert "torch 2.9.1+cpu is too old; run: " in only_complaint(output)


def test_pip_checks_the_system_before_it_downloads_torch(tmp_path):
    environment = Environment.create(tmp_path / "env")
    source = copy_checkout(tmp_path / "source")
    output = environment.pip("install", source, env={"CXX": str(tmp_path / "absent")}, fails=True)
    assert only_complaint(output).endswith("run: sudo apt-get install g++")
    assert "Installing backend dependencies" not in output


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
    configure(folder, "-DOXCART_UNITY=OFF")
    return json.loads((folder / "compile_commands.json").read_text())


LAYERS = ["rpc", "batching", "src", "python"]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("header", "layers_that_see_it"),
    [
        ("uv.h", ["rpc", "src", "python"]),
        ("oxcart/rpc/build_info.h", ["rpc", "src", "python"]),
        ("c10/macros/Macros.h", ["batching", "src", "python"]),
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
