import pytest
from cmake_projects import DEVELOPMENT_BUILD


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """What `make build` has built, installed and then moved. It has kernels if there is an nvcc."""
    return DEVELOPMENT_BUILD.install(tmp_path_factory.mktemp("installed") / "the prefix")
