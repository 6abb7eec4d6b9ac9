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
        forget = ["-UTorch_*", "-UREQUEST", "-UCORE_ONLY", "-Uoxcart_DIR"]
        return scratch.configure(*forget, prefixes=[prefix, *torch_prefixes], **how)

    return configure


def test_only_public_headers_are_on_the_include_path(prefix):
    public = [name for folder in CHECKOUT.glob("*/include") for name in headers_in(folder)]
    assert "oxcart/peer.h" in public
    assert headers_in(prefix / "include") == sorted(public)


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
        needs_torch = (CHECKOUT / "libtorch/include" / name).exists()
        compiler = user.compiler_for("whole_torch" if needs_torch else "double")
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
    configure(imitate_libtorch(tmp_path / "other"), **how)
    assert f"{TORCH}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


def test_torch_is_found_by_its_own_cmake_prefix_path(configure, scratch):
    configure(torch.utils.cmake_prefix_path)
    assert f"{TORCH}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


def test_an_archive_serves(configure, scratch, tmp_path):
    archive = imitate_libtorch(tmp_path / "libtorch")
    configure(archive)
    assert f"{archive}/lib/libtorch_cpu.so" in (scratch.folder / "build.ninja").read_text()


@pytest.mark.parametrize("how", [{"REQUEST": "COMPONENTS;core"}, {"CORE_ONLY": "ON"}], ids=str)
def test_core_needs_no_torch(configure, scratch, how):
    configure(**how)
    assert scratch.output_of("double") == "2 4 6\n"
    assert not re.findall(
        "torch|c10|python", run("readelf", "--dynamic", scratch.folder / "double")
    )


def test_no_torch_stops_a_project_that_asks_for_it(configure):
    line = only_complaint(configure(REQUEST="COMPONENTS;oxcart", fails=True))
    assert "no libtorch was found; add its folder" in line


def test_no_torch_stops_a_project_that_links_to_it(configure):
    assert "no libtorch was found: add its folder" in " ".join(configure(fails=True).split())


def test_an_old_torch_is_named(configure, tmp_path):
    old = imitate_libtorch(tmp_path / "libtorch", version="2.9.1")
    line = only_complaint(configure(old, REQUEST="COMPONENTS;batching", fails=True))
    assert f"torch 2.9.1 in {old} is too old" in line


def test_sibling_folders_find_it_and_export_what_links_to_it(prefix, tmp_path):
    Project(PROJECTS / "siblings", tmp_path).configure(prefixes=[prefix, TORCH])
    (exported,) = tmp_path.glob("first/CMakeFiles/Export/**/first.cmake")
    assert '"oxcart::oxcart"' in exported.read_text()


def test_version_is_that_of_the_python_package(configure):
    configure(TORCH, REQUEST=f"{oxcart.__version__};EXACT")
    configure(TORCH, REQUEST="0.1")  # As the first release's manual has it.
    assert f"version: {oxcart.__version__}" in configure(TORCH, REQUEST="99", fails=True)


def test_an_unknown_component_is_named(configure):
    line = only_complaint(configure(TORCH, REQUEST="COMPONENTS;rcp", fails=True))
    assert "there is no component rcp" in line


def test_the_checkout_offers_the_package_and_its_torch(tmp_path):
    assert_pads(tmp_path, oxcart.cmake_prefix_path)
