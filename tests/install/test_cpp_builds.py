"""Building with CMake alone: with no Python, rpc/ by itself, and inside another project.

The build folders lie in a copy of the checkout, beside where build/dev would, and have its flags.
So ccache has their objects already.
"""

import re
import shutil
import sys

import pytest
from cmake_projects import NO_PYTHON, PROJECTS, TORCH, Project, assert_pads
from installing import CHECKOUT, copy_checkout, only_complaint, run

import oxcart._core

pytestmark = pytest.mark.timeout(1800)  # Without ccache these are full builds.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("cpp") / "source")


def test_it_builds_with_neither_python_nor_torch_and_then_serves_a_libtorch(source, tmp_path):
    library = Project(source, source / "build/no-python")
    library.configure(OXCART_KERNELS="OFF", **NO_PYTHON)
    library.build()
    assert not [name for name in library.cache() if name.startswith(("Python_", "_Python"))]
    prefix = library.install(tmp_path / "prefix")
    shutil.rmtree(library.folder)
    assert_pads(tmp_path / "user", prefix, TORCH)


def test_no_libtorch_for_a_build_that_asks_for_it(tmp_path):
    output = Project(CHECKOUT, tmp_path).configure(OXCART_LIBTORCH="ON", fails=True)
    assert "no libtorch was found; add its folder" in only_complaint(output)


def test_rpc_alone_installs(source, tmp_path):
    library = Project(source, source / "build/rpc")
    library.configure(OXCART_RPC_ONLY="ON", **NO_PYTHON)
    library.build()
    prefix = library.install(tmp_path / "prefix")
    assert {path.name for path in (prefix / "include/oxcart").iterdir()} == {"base", "rpc"}

    user = Project(PROJECTS / "plain", tmp_path / "user")
    user.configure(prefixes=[prefix])
    assert user.output_of("echo") == "hello\n"
    output = user.configure(prefixes=[prefix, TORCH], REQUEST="COMPONENTS;batching", fails=True)
    assert "built with OXCART_RPC_ONLY" in only_complaint(output)


def test_subdirectory_builds(source):
    parent = Project(PROJECTS / "parent", source / "build/parent")
    ccache = shutil.which("ccache")
    parent.configure(
        prefixes=[TORCH],
        OXCART_FOLDER=source,
        TORCH_FOLDER=TORCH,
        CMAKE_CXX_FLAGS="-O2 -DNDEBUG",
        CMAKE_CXX_COMPILER_LAUNCHER=f"env;CCACHE_BASEDIR={source};{ccache}" if ccache else "",
    )
    assert parent.output_of("echo") == "hello\n"


def test_subdirectory_needs_no_libtorch_for_the_core(tmp_path):
    parent = Project(PROJECTS / "parent", tmp_path)
    own = {"TORCH_FOLDER": TORCH, "OXCART_FOLDER": CHECKOUT}
    assert "no libtorch was found" in " ".join(parent.configure(**own, fails=True).split())
    parent.configure(**own, CORE_ONLY="ON")
    assert not [word for word in parent.compiler_for("double") if "torch-" in word]


def test_subdirectory_leaves_the_host_alone(tmp_path):
    parent = Project(PROJECTS / "parent", tmp_path)
    own = {"TORCH_FOLDER": TORCH, "Python_EXECUTABLE": sys.executable, "CMAKE_CXX_STANDARD": 17}

    def look(oxcart_folder):
        parent.configure(prefixes=[TORCH], OXCART_FOLDER=oxcart_folder, **own)
        targets = re.findall(r"^(\w+): phony", run("ninja", "-C", tmp_path, "-t", "targets"), re.M)
        return parent.cache(), parent.compiler_for("unrelated"), set(targets)

    cache_before, flags_before, targets_before = look("")
    cache, flags, targets = look(CHECKOUT)
    assert flags == flags_before
    added = targets - targets_before - {"echo", "double", "pad", "whole_torch"}
    assert "oxcart_rpc" in added
    assert [name for name in added if not name.startswith("oxcart")] == []

    changed = {key for key in cache if cache[key] != cache_before.get(key)}
    of_find_package = r"fmt_DIR|OPENSSL_|PKG_CONFIG_|pkgcfg_lib__OPENSSL"
    unforeseen = [k for k in changed if not re.match(f"(?i:oxcart_)|{of_find_package}", k)]
    assert [key for key in unforeseen if not key.endswith(":INTERNAL")] == []
    assert cache["OXCART_PYTHON:BOOL"] == cache["OXCART_TESTS:BOOL"] == "OFF"

    for target in ("oxcart_rpc", "oxcart_backend", "oxcart", "echo", "whole_torch"):
        standards = [word for word in parent.compiler_for(target) if word.startswith("-std=")]
        assert standards[-1].endswith("++20")
    ours = [word for word in parent.compiler_for("whole_torch") if str(CHECKOUT) in word]
    assert sorted(ours) == sorted(f"-I{folder}" for folder in CHECKOUT.glob("[a-z]*/include"))

    run("cmake", "--install", tmp_path, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


@pytest.mark.matrix
@pytest.mark.timeout(3600)
def test_subdirectory_builds_in_full_with_the_hosts_fmt_and_cuda(tmp_path):
    has_kernels = oxcart._core.build_info()["cuda_kernels"]
    cuda = {"OTHER_LANGUAGE": "CUDA", "OXCART_KERNELS": "REQUIRED"} if has_kernels else {}
    parent = Project(PROJECTS / "parent", tmp_path)
    own = {"TORCH_FOLDER": TORCH, "FMT_FIRST": "ON", "CMAKE_CXX_STANDARD": 17}
    # Each file is compiled alone here, since a unity build hides a missing include.
    parent.configure(prefixes=[TORCH], OXCART_FOLDER=CHECKOUT, OXCART_UNITY="OFF", **own, **cuda)
    assert parent.output_of("echo") == "hello\n"
    assert parent.output_of("whole_torch") == "8\n"
