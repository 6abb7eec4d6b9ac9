oxcart_use_internals(base rpc batching src)
set(OXCART_PACKAGE_DIR "${CMAKE_CURRENT_SOURCE_DIR}/oxcart" CACHE PATH "Where the extension lands")

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  oxcart_stop("no Python 3.11 or later with headers; run: sudo apt-get install python3-dev")
endif()

include(../cmake/package/HeaderView.cmake)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE
                ERROR_QUIET RESULT_VARIABLE failed)
if(failed)
  oxcart_stop("pybind11 was not found; run: ${Python_EXECUTABLE} -m pip install pybind11")
endif()
add_library(oxcart::_pybind11 INTERFACE IMPORTED)
oxcart_expose_headers(oxcart::_pybind11 "${PROJECT_BINARY_DIR}/include/pybind11"
                      "${pybind11_include}/pybind11")

Python_add_library(_core MODULE WITH_SOABI)
oxcart_add_sources(_core "${CMAKE_CURRENT_SOURCE_DIR}/bindings")
target_link_libraries(_core PRIVATE oxcart::core oxcart::_fmt oxcart::_pybind11)
# Another extension may have its own CUDA runtime, or its own Oxcart.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${OXCART_PACKAGE_DIR}")

# An installed extension needs the path to a library from outside the system's folders, as conda's are.
get_target_property(fmt_library fmt::fmt LOCATION)
foreach(path "${OXCART_LIBUV_LIBRARY}" "${fmt_library}" "${OPENSSL_SSL_LIBRARY}")
  get_filename_component(folder "${path}" DIRECTORY)
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH "${folder}")
  endif()
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  include(../cmake/PythonPrefix.cmake)
endif()
