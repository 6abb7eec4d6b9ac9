# A project that has Oxcart as a subdirectory, if OXCART_FOLDER is given.
cmake_minimum_required(VERSION 3.23)
project(parent CXX ${OTHER_LANGUAGE})

# Names that Oxcart's own build uses, or might.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_BINARY_DIR}")
foreach(name Helpers Compiler Libraries Torch Kernels Install)
  file(WRITE "${PROJECT_BINARY_DIR}/${name}.cmake" "message(FATAL_ERROR \"not Oxcart's\")")
endforeach()
foreach(name libuv::libuv torch::cpu torch::c10 pybind11::headers)
  add_library(${name} INTERFACE IMPORTED)
endforeach()

if(FMT_FIRST)
  include(../own_fmt.cmake)
endif()
if(OXCART_FOLDER)
  add_subdirectory("${OXCART_FOLDER}" oxcart)
  include(../plain/programs.cmake)
endif()
if(NOT FMT_FIRST)
  include(../own_fmt.cmake)
endif()

add_executable(unrelated EXCLUDE_FROM_ALL ../plain/echo.cc)
