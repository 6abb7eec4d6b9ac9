"""One real wheel: built by plain pip from the sdist, and run in a clean environment.

To stay quick, the environment borrows its dependencies, torch among them, from the one that runs
the tests.
"""

import sys
import zipfile
from pathlib import Path

import pytest
import torch
from cmake_projects import PROJECTS, Project, assert_pads, imitate_libtorch
from installing import IMPORT_ORDERS, Environment, copy_checkout, only_complaint, run

pytestmark = pytest.mark.timeout(1800)  # Without ccache the wheel is a full build.


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    environment = Environment.create(tmp_path_factory.mktemp("env"))
    environment.borrow_dependencies()
    return environment


@pytest.fixture(scope="module")
def build_log(environment, tmp_path_factory):
    """Builds the wheel into the environment's root, with no way to run a CUDA compiler."""
    source = copy_checkout(tmp_path_factory.mktemp("wheel") / "source")
    build_sdist = "import oxcart_backend; oxcart_backend.build_sdist('dist')"
    run(sys.executable, "-c", build_sdist, cwd=source, env={"PYTHONPATH": "build_backend"})
    (sdist,) = source.glob("dist/*.tar.gz")
    log = environment.root / "build.log"
    options = ["--no-deps", "--no-cache-dir", f"--log={log}", f"--wheel-dir={environment.root}"]
    environment.pip("wheel", *options, sdist, env={"CUDACXX": "/bin/false"})
    return log.read_text()


@pytest.fixture(scope="module")
def wheel(environment, build_log):
    (path,) = environment.root.glob("oxcart-*.whl")
    return path


@pytest.fixture(scope="module")
def installed(environment, wheel):
    environment.pip("install", wheel)
    return environment


def test_isolated_build_fetches_no_second_torch(build_log):
    assert "Collecting pybind11" in build_log
    assert "Collecting torch" not in build_log


def test_wheel_is_typed_and_bundles_no_library(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"oxcart/py.typed", "oxcart/_core.pyi"} <= set(names)
    assert [name.partition(".")[0] for name in names if ".so" in name] == ["oxcart/_core"]
    assert {name.partition("/")[0] for name in names} == {"oxcart", "oxcart-0.1.0.dist-info"}


def test_extension_records_no_path_to_the_torch_of_the_build(installed):
    (extension,) = installed.root.glob("lib/*/site-packages/oxcart/_core*.so")
    dynamic_section = run("readelf", "--dynamic", extension)
    assert "libtorch_cpu.so" in dynamic_section
    assert "torch/lib" not in dynamic_section


@pytest.mark.parametrize("modules", IMPORT_ORDERS)
def test_works_in_either_import_order(installed, modules):
    installed.assert_oxcart_works(modules)


def test_cpp_projects_find_it_and_the_environments_torch(installed, tmp_path):
    prefix = Path(installed.evaluate("import oxcart; print(oxcart.cmake_prefix_path)"))
    assert prefix.is_relative_to(installed.root)
    assert_pads(tmp_path, prefix)


def test_cpp_projects_take_the_torch_beside_the_package_first(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    beside = imitate_libtorch(tmp_path / "torch", version="2.99.0")
    user = Project(PROJECTS / "plain", tmp_path / "user")
    output = user.configure(prefixes=[tmp_path / "oxcart/_prefix"], fails=True)
    assert f"but {beside} has torch 2.99.0" in only_complaint(output)


def test_command_is_installed(installed):
    assert "demo" in run(installed.root / "bin/oxcart", "--help")


@pytest.mark.parametrize(
    ("swap", "other_build"),
    [
        ("torch.__version__ = '9.0.0'", "torch 9.0.0"),
        ("torch.version.cuda = '99.1'", "CUDA 99.1"),
        ("torch.version.git_version = 'abcdef'", "commit abcdef"),
        ("torch.compiled_with_cxx11_abi = lambda: False", "pre-C++11 ABI"),
    ],
)
def test_another_torch_gives_both_builds_and_the_mend(installed, swap, other_build):
    output = installed.evaluate(f"import torch; {swap}; import oxcart", fails=True)
    built, _, rest = output.partition("ImportError: ")[2].partition("but this environment has")
    assert f"built against torch {torch.__version__} " in built
    assert other_build not in built
    assert other_build in rest
    assert rest.endswith(
        "run in a checkout of oxcart:\n"
        f"    {installed.python} -m pip install --force-reinstall --no-deps --no-cache-dir ."
    )


def test_without_a_toolkit_it_installs_and_the_build_says_so(installed, build_log):
    assert "no CUDA kernels" in build_log
    assert "torch's own operators" in build_log
    assert (
        installed.evaluate("import oxcart; print(oxcart._core.build_info()['cuda_kernels'])")
        == "False"
    )
