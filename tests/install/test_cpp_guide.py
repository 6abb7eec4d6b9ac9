"""The manual's C++ builds against the installed package, and its assertions hold."""

import re
import sys

import pytest
from cmake_projects import TORCH, Project
from installing import CHECKOUT, run

GUIDE = CHECKOUT / "docs/cpp.md"
RELEASE = CHECKOUT / "build/release"
INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)


def blocks_of(language, page):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))


def test_no_other_page_has_cpp():
    assert [page for page in CHECKOUT.glob("docs/*.md") if blocks_of("cpp", page)] == [GUIDE]


@pytest.mark.parametrize(
    "page", [GUIDE, pytest.param(RELEASE / "docs/cpp.md", marks=pytest.mark.compat, id="release")]
)
def test_the_guide_is_one_program(page, prefix, tmp_path):
    code = blocks_of("cpp", page)
    includes, body = "".join(INCLUDE.findall(code)), INCLUDE.sub("", code)
    (tmp_path / "service.cc").write_text(
        f"{includes}#undef NDEBUG\n#include <cassert>\n#include <cstdio>\n"
        f'int main() {{\n{body}\nassert(std::puts("asserted") >= 0);\n}}\n'
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.23)\nproject(guide CXX)\n"
        f"add_executable(service service.cc)\n{blocks_of('cmake', page)}"
    )
    guide = Project(tmp_path, tmp_path / "build")
    guide.configure(prefixes=[prefix, TORCH])
    assert guide.output_of("service") == "asserted\n"


@pytest.mark.compat
def test_the_releases_service_runs_unchanged(prefix, tmp_path):
    example = Project(RELEASE / "examples/cpp_service", tmp_path)
    example.configure(prefixes=[prefix, TORCH])
    example.build()
    run(sys.executable, example.source / "client.py", tmp_path / "service")
