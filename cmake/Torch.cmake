# Defines torch::cpu and torch::python from the torch that Python_EXECUTABLE imports.
# Torch's own CMake package is not used: on a CUDA build it demands a CUDA toolkit.

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  oxcart_stop("no Python 3.11 or later with headers; run: sudo apt-get install python3-dev")
endif()

# The build backend asks on our behalf, because an isolated build cannot import the user's torch.
set(TORCH_JSON "$ENV{OXCART_TORCH_JSON}")
if(NOT TORCH_JSON)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/query_torch.py"
                  OUTPUT_VARIABLE TORCH_JSON
                  ERROR_VARIABLE reason ERROR_STRIP_TRAILING_WHITESPACE
                  RESULT_VARIABLE failed)
  if(failed)
    oxcart_stop("${reason}")
  endif()
endif()
string(JSON TORCH_ROOT GET "${TORCH_JSON}" root)
string(JSON TORCH_BUILD GET "${TORCH_JSON}" build)
string(JSON TORCH_CXX11_ABI GET "${TORCH_BUILD}" cxx11_abi)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")

foreach(name c10 torch_cpu torch_python)
  string(REPLACE "torch_" "" target "torch::${name}")
  add_library(${target} SHARED IMPORTED)
  set_target_properties(${target} PROPERTIES IMPORTED_LOCATION "${TORCH_ROOT}/lib/lib${name}.so")
endforeach()
target_link_libraries(torch::cpu INTERFACE torch::c10)
target_link_libraries(torch::python INTERFACE torch::cpu)
target_compile_definitions(torch::c10 INTERFACE _GLIBCXX_USE_CXX11_ABI=$<BOOL:${TORCH_CXX11_ABI}>)

# A wheel keeps lib/ and include/ in the package. conda links the libraries in from its prefix.
file(REAL_PATH "${TORCH_ROOT}/lib/libc10.so" libc10)
get_filename_component(torch_include "${libc10}/../../include" ABSOLUTE)
if(NOT EXISTS "${torch_include}/ATen")
  oxcart_stop("torch has no headers in ${torch_include}; install it with pip or conda")
endif()

# That folder also holds torch's copies of fmt and pybind11, which must stay out of sight.
# The view is named after the build, so that another torch recompiles everything.
string(MD5 build_id "${TORCH_BUILD}")
oxcart_expose_headers(torch::c10 "torch-${build_id}" "${torch_include}" ATen c10 caffe2 torch)
