"""Where C++ projects find this copy of the library."""

from pathlib import Path

cmake_prefix_path = str(Path(__file__).with_name("_prefix"))
"""The folder to add to CMAKE_PREFIX_PATH for `find_package(oxcart)`."""
