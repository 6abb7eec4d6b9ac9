"""Plain pip beside real builds of torch. It downloads gigabytes: run `make install-matrix`.

The environments that start with a torch are kept between runs, in $OXCART_MATRIX_DIR.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from installing import IMPORT_ORDERS, Environment, copy_checkout, run

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(3600)]

KEPT = Path(os.environ.get("OXCART_MATRIX_DIR", "~/.cache/oxcart/install-matrix")).expanduser()
OLDEST = "torch==2.11.*"


def torch_version(environment):
    return environment.evaluate("import torch; print(torch.__version__)")


def torch_on_disk(environment):
    """Changes if torch is reinstalled, even at the same version."""
    code = "import os, torch; print(torch.__file__, os.stat(torch.__file__).st_ctime_ns)"
    return environment.evaluate(code)


def assert_works(environment):
    for modules in IMPORT_ORDERS:
        environment.assert_oxcart_works(modules)


def assert_installs_and_leaves_torch(environment, target, log, **how):
    environment.pip("uninstall", "--yes", "oxcart")
    before = torch_on_disk(environment)
    environment.pip("install", f"--log={log}", target, **how)
    assert "Collecting torch" not in log.read_text()
    assert torch_on_disk(environment) == before
    assert_works(environment)


def assert_mismatch(environment, built_against):
    """Returns the command that the error offers."""
    error = environment.evaluate("import oxcart", fails=True).partition("ImportError: ")[2]
    assert f"built against torch {built_against} " in error
    assert f"environment has torch {torch_version(environment)} " in error
    return shlex.split(error.splitlines()[-1])


@pytest.fixture
def source(tmp_path):
    return copy_checkout(tmp_path / "source")


@pytest.fixture
def git_url(source):
    """Names a commit, which is what makes pip cache the wheel that it builds."""
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Sources")
    return f"git+file://{source}@{run(*git, 'rev-parse', 'HEAD').strip()}"


@pytest.fixture
def empty(tmp_path):
    yield Environment.create(tmp_path / "env")
    shutil.rmtree(tmp_path / "env")


@pytest.fixture(scope="module")
def oldest():
    environment = Environment.create(KEPT / "oldest")
    environment.pip("install", OLDEST)
    return environment


@pytest.fixture(scope="module")
def cpu_only():
    root = KEPT / "cpu-only"
    if not root.exists():
        assert shutil.which("micromamba"), "the CPU-only torch needs micromamba on PATH"
        packages = ["pytorch-cpu>=2.11", "pip"]
        run("micromamba", "create", "--yes", f"--prefix={root}", "--channel=conda-forge", *packages)
    environment = Environment(root)
    assert environment.evaluate("import torch; print(torch.version.cuda)") == "None"
    return environment


def test_oldest_torch(oldest, source, tmp_path):
    assert_installs_and_leaves_torch(oldest, ".", tmp_path / "log", cwd=source)


def test_cpu_only_torch(cpu_only, git_url, tmp_path):
    root = cpu_only.root
    activated = {"CONDA_PREFIX": str(root), "PATH": f"{root}/bin:{os.environ['PATH']}"}
    assert_installs_and_leaves_torch(cpu_only, git_url, tmp_path / "log", env=activated)


def test_isolation_by_virtual_environment(oldest, source, tmp_path):
    oldest.pip("uninstall", "--yes", "oxcart")
    newest_pip = [sys.executable, "-m", "pip", "--python", oldest.python]
    log = tmp_path / "log"
    run(*newest_pip, "install", "--use-feature=venv-isolation", f"--log={log}", source)
    assert "Collecting torch" not in log.read_text()
    assert_works(oldest)


def test_wheel_serves_only_the_torch_it_was_built_with(oldest, empty, source, tmp_path):
    oldest.pip("wheel", "--no-deps", f"--wheel-dir={tmp_path}", source)
    (wheel,) = tmp_path.glob("oxcart-*.whl")
    assert_installs_and_leaves_torch(oldest, wheel, tmp_path / "log")

    empty.borrow_dependencies()
    before = torch_on_disk(empty)
    empty.pip("install", wheel)
    assert torch_on_disk(empty) == before
    assert_mismatch(empty, built_against=torch_version(oldest))


def test_no_torch_brings_the_newest_and_a_swap_is_mended(empty, git_url, tmp_path):
    cache = {"PIP_CACHE_DIR": str(tmp_path / "cache")}
    empty.pip("install", git_url, env=cache)
    assert_works(empty)
    newest = torch_version(empty)
    assert f"torch ({newest.partition('+')[0]})" in empty.pip("index", "versions", "torch")

    empty.pip("install", OLDEST)
    mend = assert_mismatch(empty, built_against=newest)
    assert list(tmp_path.glob("cache/wheels/**/oxcart-*.whl")), "pip has no stale wheel to avoid"
    before = torch_on_disk(empty)
    run(*mend, env=cache)
    assert torch_on_disk(empty) == before
    assert_works(empty)
