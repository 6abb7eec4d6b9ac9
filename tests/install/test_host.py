"""The installed library as a guest in a program that has its own libuv loop, fmt and torch."""

import re
import shutil

import pytest
import torch
from cmake_projects import PROJECTS, TORCH, Project
from installing import run

OWN_FMT = re.search(r"define FMT_VERSION (\d+)", (TORCH / "include/fmt/base.h").read_text())[1]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One build folder for all the tests, so that the program is compiled once."""
    return Project(PROJECTS / "host", tmp_path_factory.mktemp("host"))


def configure(host, *prefixes, **variables):
    forget = ["-UTorch_DIR", "-UFIND_TORCH", "-UOXCART_LIBUV_LIBRARY"]
    host.configure(*forget, prefixes=prefixes, TORCH_FOLDER=TORCH, **variables)


@pytest.mark.parametrize("program", ["torch_first", "oxcart_first", "in_shared_library"])
def test_peers_talk_in_silence_and_leave_no_mark(host, prefix, program):
    configure(host, prefix, TORCH)
    assert host.output_of(program) == f"fmt {OWN_FMT}, libuv from libuv.so.1\n"
    assert "python" not in re.sub(r"=> \S+", "", run("ldd", host.folder / program))


def test_a_hosts_static_libuv_serves_both(host, prefix):
    archive = run("c++", "-print-file-name=libuv_a.a").strip()
    configure(host, prefix, TORCH, OXCART_LIBUV_LIBRARY=archive)
    assert host.output_of("torch_first") == f"fmt {OWN_FMT}, libuv from torch_first\n"


@pytest.mark.skipif(
    bool(torch.version.cuda) and not shutil.which("nvcc"),
    reason="the CMake package of a CUDA torch demands a toolkit",
)
@pytest.mark.parametrize(("when", "torch_prefixes"), [("before", []), ("after", [TORCH])])
def test_the_host_may_find_torch_itself(host, prefix, when, torch_prefixes):
    configure(host, prefix, *torch_prefixes, FIND_TORCH=when)
    assert host.output_of("torch_first") == f"fmt {OWN_FMT}, libuv from libuv.so.1\n"
