# The least that a user writes, in a project whose own standard is older than Oxcart's.
cmake_minimum_required(VERSION 3.23)
project(plain CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(oxcart ${REQUEST} REQUIRED)
find_package(oxcart ${REQUEST} REQUIRED)  # As when another package depends on it too.

include(programs.cmake)
