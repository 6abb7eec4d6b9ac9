"""One real wheel: built as `make wheels` does, and run in clean environments.

To stay quick, the environments borrow their dependencies from the one that runs the tests.
"""

import email
import re
import sys
import zipfile
from pathlib import Path

import pytest
from cmake_projects import PROJECTS, Project, assert_pads, imitate_libtorch
from installing import IMPORT_ORDERS, Environment, build_wheel, only_complaint, run
from packaging.requirements import Requirement

import oxcart

pytestmark = pytest.mark.timeout(1800)  # Without ccache the wheel is a full build.

# What every Linux that the wheel's tag admits has.
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wheel")


@pytest.fixture(scope="module")
def wheel(folder):
    """Built with no way to run a CUDA compiler."""
    return build_wheel(folder, {"CUDACXX": "/bin/false", "PIP_LOG": str(folder / "build.log")})


@pytest.fixture(scope="module")
def build_log(folder, wheel):
    return (folder / "build.log").read_text()


def install(wheel, root, *extras):
    environment = Environment.create(root).borrow_dependencies(*extras)
    environment.pip("install", "--no-index", wheel, env={"CXX": "/bin/false"})
    return environment


@pytest.fixture(scope="module")
def bare(wheel, folder):
    return install(wheel, folder / "bare")


@pytest.fixture(scope="module")
def with_torch(wheel, folder):
    return install(wheel, folder / "with-torch", "torch")


def test_the_build_is_isolated_and_fetches_no_torch(build_log):
    assert "Collecting pybind11" in build_log
    assert "Collecting torch" not in build_log


def test_it_is_typed_and_tagged_for_any_linux(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"oxcart/py.typed", "oxcart/_core.pyi"} <= set(names)
    assert {name.partition("/")[0] for name in names} == {
        "oxcart",
        "oxcart.libs",
        f"oxcart-{oxcart.__version__}.dist-info",
    }
    assert f"cp3{sys.version_info.minor}-manylinux_" in wheel.name


def test_it_requires_only_numpy_and_cloudpickle(wheel):
    text = zipfile.ZipFile(wheel).read(f"oxcart-{oxcart.__version__}.dist-info/METADATA")
    requirements = map(Requirement, email.message_from_bytes(text).get_all("Requires-Dist"))
    assert {r.name for r in requirements if r.marker is None} == {"numpy", "cloudpickle"}


def test_the_extension_loads_only_its_own_libraries_and_the_systems(bare):
    (extension,) = bare.root.glob("lib/*/site-packages/oxcart/_core*.so")
    loaded = dict(re.findall(r"(\S+) => (\S+)", run("ldd", extension)))
    others = {name: path for name, path in loaded.items() if not SYSTEM_LIBRARY.fullmatch(name)}
    assert {name.partition("-")[0] for name in others} == {"libcrypto", "libfmt", "libssl", "libuv"}
    assert all(Path(path).parent.name == "oxcart.libs" for path in others.values())


def test_it_works_without_torch(bare):
    assert "No module named 'torch'" in bare.evaluate("import torch", fails=True)
    bare.assert_oxcart_works("oxcart, numpy")


@pytest.mark.parametrize("modules", IMPORT_ORDERS)
def test_it_works_with_torch_in_either_import_order(with_torch, modules):
    with_torch.assert_oxcart_works(modules)


@pytest.mark.parametrize(
    ("code", "extra"),
    [("import oxcart; oxcart.EnvPool", "envs"), ("import oxcart.metrics", "metrics")],
)
def test_a_missing_extra_gives_the_line_that_installs_it(bare, code, extra):
    assert f"pip install 'oxcart[{extra}]'" in bare.evaluate(code, fails=True)


def test_the_command_works_without_extras_and_names_the_demos(bare):
    assert "demo" in run(bare.root / "bin/oxcart", "--help")
    output = run(bare.root / "bin/oxcart", "demo", fails=True)
    assert "pip install 'oxcart[demo]'" in output
    assert "Traceback" not in output


def cmake_prefix_path(environment):
    prefix = Path(environment.evaluate("import oxcart; print(oxcart.cmake_prefix_path)"))
    assert prefix.is_relative_to(environment.root)
    return prefix


def test_cpp_projects_use_its_core_without_torch(bare, tmp_path):
    user = Project(PROJECTS / "plain", tmp_path)
    user.configure(prefixes=[cmake_prefix_path(bare)], CORE_ONLY="ON")
    assert user.output_of("double") == "2 4 6\n"


def test_cpp_projects_find_the_torch_beside_it(with_torch, tmp_path):
    prefix = cmake_prefix_path(with_torch)
    (prefix.parents[1] / "torch").symlink_to(with_torch.root / "borrowed/torch")
    assert_pads(tmp_path, prefix)


def test_cpp_projects_are_told_that_the_torch_beside_it_is_old(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    beside = imitate_libtorch(tmp_path / "torch", version="2.9.1")
    user = Project(PROJECTS / "plain", tmp_path / "user")
    how = {"prefixes": [tmp_path / "oxcart/_prefix"], "REQUEST": "COMPONENTS;oxcart"}
    assert f"torch 2.9.1 in {beside} is too old" in only_complaint(
        user.configure(**how, fails=True)
    )


def test_without_a_toolkit_it_builds_and_says_so(bare, build_log):
    assert "no CUDA kernels" in build_log
    assert "torch's own operators" in build_log
    code = "import oxcart; print(oxcart._core.build_info()['cuda_kernels'])"
    assert bare.evaluate(code) == "False"
