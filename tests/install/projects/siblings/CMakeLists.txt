# Two folders that each find Oxcart for themselves, and export a library that links to it.
cmake_minimum_required(VERSION 3.23)
project(siblings CXX)

foreach(name first second)
  add_subdirectory(part ${name})
endforeach()
