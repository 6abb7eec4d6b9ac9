"""One wheel beside real builds of torch, and each installer. Run `make install-matrix`.

It downloads gigabytes, so the environments that have a torch are kept between runs, in
$OXCART_MATRIX_DIR.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from cmake_projects import assert_pads
from installing import CHECKOUT, IMPORT_ORDERS, Environment, build_wheel, copy_checkout, run

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(3600)]

KEPT = Path(os.environ.get("OXCART_MATRIX_DIR", "~/.cache/oxcart/install-matrix")).expanduser()
TOOLS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


def with_torch(name, requirement):
    environment = Environment.create(KEPT / name)
    environment.pip("install", "--upgrade", requirement)
    return environment


def cpu_only():
    root = KEPT / "cpu-only"
    if not root.exists():
        assert shutil.which("micromamba"), "the CPU-only torch needs micromamba on PATH"
        packages = ["pytorch-cpu>=2.11", f"python=3.{sys.version_info.minor}", "pip"]
        run("micromamba", "create", "--yes", f"--prefix={root}", "--channel=conda-forge", *packages)
    environment = Environment(root)
    assert environment.evaluate("import torch; print(torch.version.cuda)") == "None"
    return environment


ENVIRONMENTS = {
    "oldest": lambda: with_torch("oldest", "torch==2.11.*"),
    "newest": lambda: with_torch("newest", "torch"),
    "cpu-only": cpu_only,
}


@pytest.fixture(scope="module", params=ENVIRONMENTS)
def installed(request, wheel):
    """Has the wheel and its extras, beside a torch that the install has left as it was."""
    environment = ENVIRONMENTS[request.param]()
    torch_on_disk = "import os, torch; print(torch.__file__, os.stat(torch.__file__).st_ctime_ns)"
    before = environment.evaluate(torch_on_disk)
    environment.pip("uninstall", "--yes", "oxcart")
    environment.pip("install", f"{wheel}[all]", env={"CXX": "/bin/false"})
    assert environment.evaluate(torch_on_disk) == before
    return environment


def test_the_wheel_passes_the_python_tests(installed):
    for modules in IMPORT_ORDERS:
        installed.assert_oxcart_works(modules)
    pip = [sys.executable, "-m", "pip", "--python", installed.python]
    run(*pip, "install", "--group=test", cwd=CHECKOUT)
    path = {"PATH": f"{installed.root}/bin:{TOOLS}:{os.environ['PATH']}"}
    pytest_command = [installed.python, "-m", "pytest", "-q", "-n", "auto", "--dist", "loadfile"]
    run(*pytest_command, "tests/python", cwd=CHECKOUT, env=path)


def test_the_wheels_adapter_compiles_against_that_torch(installed, tmp_path):
    assert_pads(tmp_path, installed.evaluate("import oxcart; print(oxcart.cmake_prefix_path)"))


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Sources")
    return f"git+file://{source}"


@pytest.mark.parametrize("installer", ["pip", "pip from git", "uv"])
def test_an_installer_builds_it_without_looking_at_torch(installer, tmp_path):
    source = copy_checkout(tmp_path / "source")
    environment = Environment.create(tmp_path / "env")
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/torch.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    environment.add_to_path(tmp_path / "packages")
    if installer == "uv":
        run(TOOLS / "uv", "pip", "install", f"--python={environment.python}", ".", cwd=source)
    else:
        environment.pip("install", "." if installer == "pip" else git_url(source), cwd=source)
    environment.assert_oxcart_works("oxcart, numpy")
    assert not (tmp_path / "imported").exists()
