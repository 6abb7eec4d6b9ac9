"""What `cmake --install` gives, and how find_package(oxcart) finds torch or says what is wrong."""

import re
from pathlib import Path

import pytest
import torch
from cmake_projects import PROJECTS, TORCH, Project, assert_pads, imitate_libtorch
from installing import CHECKOUT, only_complaint, run

import oxcart


def headers_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def user(prefix, tmp_path_factory):
    project = Project(PROJECTS / "plain", tmp_path_factory.mktemp("user"))
    project.configure(prefixes=[prefix, TORCH])
    return project


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return Project(PROJECTS / "plain", tmp_path_factory.mktemp("scratch"))


@pytest.fixture
def configure(scratch, prefix):
    """Configures with nothing remembered but the compiler, which takes the longest to find."""

    def configure(*torch_prefixes, **how):
        forget = ["-UTorch_*", "-UREQUEST", "-Uoxcart_DIR"]
        return scratch.configure(*forget, prefixes=[prefix, *torch_prefixes], **how)

    return configure


def test_only_public_headers_are_installed(prefix):
    public = [name for folder in CHECKOUT.glob("*/include") for name in headers_in(folder)]
    assert "oxcart/peer.h" in public
    assert headers_in(prefix / "include") == sorted(public)
    assert len(list(prefix.rglob("*.h"))) == len(public)


def test_no_file_names_the_sources_the_build_or_the_first_prefix(prefix):
    for name in headers_in(prefix):
        content = (prefix / name).read_bytes()
        for path in (CHECKOUT, TORCH, prefix.parent):
            assert bytes(path) not in content, name


def test_headers_compile_and_include_no_libuv_openssl_fmt_or_python(prefix, user, tmp_path):
    source = "".join(f"#include <{name}>\n" for name in headers_in(prefix / "include"))
    options = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-MD", f"-MF{tmp_path}/included"]
    run(*user.compiler_for("whole_torch"), *options, "-xc++", "-", stdin=source)
    included = (tmp_path / "included").read_text()
    assert "ATen/core/Tensor.h" in included
    assert not re.findall(r"\S*/(?:uv\.h|openssl/|fmt/|Python\.h|pybind11/)\S*", included)


@pytest.mark.matrix
@pytest.mark.timeout(1800)
def test_each_header_compiles_alone(prefix, user):
    for name in headers_in(prefix / "include"):
        compiler = user.compiler_for("echo" if name.startswith("oxcart/rpc/") else "whole_torch")
        run(*compiler, "-fsyntax-only", "-xc++", "-", stdin=f"#include <{name}>\n")


def test_users_get_the_standard_the_abi_and_all_of_torch_but_not_its_fmt(user):
    compiler = user.compiler_for("whole_torch")
    assert [word for word in compiler if word.startswith("-std=")] == ["-std=gnu++20"]
    assert f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}" in compiler
    source = "#include <torch/torch.h>\n#include <torch/script.h>\n#include <fmt/format.h>\n"
    included = run(*compiler, "-M", "-xc++", "-", stdin=source).split()
    (fmt_header,) = {name for name in included if name.endswith("/fmt/format.h")}
    assert not Path(fmt_header).resolve().is_relative_to(TORCH.resolve())


@pytest.mark.matrix
def test_a_user_of_all_of_torch_runs(user):
    assert user.output_of("whole_torch") == "8\n"


def test_rpc_needs_no_torch(configure, scratch):
    configure(REQUEST="COMPONENTS;rpc;OPTIONAL_COMPONENTS;batching")
    assert scratch.output_of("echo") == "hello\n"
    assert "torch" not in run("readelf", "--dynamic", scratch.folder / "echo")


@pytest.mark.parametrize(
    "how",
    [
        {"Torch_DIR": TORCH / "share/cmake/Torch"},
        {"Torch_ROOT": TORCH},
        {"env": {"Torch_ROOT": str(TORCH)}},
    ],
    ids=["Torch_DIR", "Torch_ROOT", "environment"],
)
def test_a_named_torch_comes_before_the_prefix_path(configure, scratch, tmp_path, how):
    configure(imitate_libtorch(tmp_path / "other", version="2.99.0"), **how)
    assert f"{TORCH}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


def test_torch_is_found_by_its_own_cmake_prefix_path(configure, scratch):
    configure(torch.utils.cmake_prefix_path)
    assert f"{TORCH}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


def test_the_same_torch_serves_as_an_archive(configure, scratch, tmp_path):
    archive = imitate_libtorch(tmp_path / "libtorch")
    configure(archive)
    assert f"{archive}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


def test_no_torch_names_the_one_that_is_needed(configure):
    line = only_complaint(configure(fails=True))
    assert f"built against torch {torch.__version__} " in line
    assert "no libtorch was found" in line


@pytest.mark.parametrize("change", [{"version": "2.99.0+cpu"}, {"commit": "abcdef"}])
def test_another_torch_gives_both_builds(configure, tmp_path, change):
    other = imitate_libtorch(tmp_path / "libtorch", **change)
    built, _, found = only_complaint(configure(other, fails=True)).partition(f"but {other} has ")
    (difference,) = change.values()
    assert f"built against torch {torch.__version__} " in built
    assert difference not in built
    assert difference in found


def test_version_is_that_of_the_python_package(configure):
    configure(TORCH, REQUEST=f"{oxcart.__version__};EXACT")
    assert f"version: {oxcart.__version__}" in configure(TORCH, REQUEST="99", fails=True)


def test_an_unknown_component_is_named(configure):
    line = only_complaint(configure(TORCH, REQUEST="COMPONENTS;rcp", fails=True))
    assert "there is no component rcp" in line


def test_the_checkout_offers_the_package_and_its_torch(tmp_path):
    assert_pads(tmp_path, oxcart.cmake_prefix_path)
