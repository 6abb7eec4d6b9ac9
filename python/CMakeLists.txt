oxcart_use_internals(base rpc batching src)
set(OXCART_PACKAGE_DIR "${CMAKE_CURRENT_SOURCE_DIR}/oxcart" CACHE PATH "Where the extension lands")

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
target_link_libraries(_core PRIVATE oxcart::oxcart oxcart::_fmt oxcart::_pybind11
                                    "${OXCART_TORCH_ROOT}/lib/libtorch_python.so")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${OXCART_PACKAGE_DIR}")

# An installed extension records no path to torch, which is loaded before it. It does need one to
# a library from outside the system's folders, such as conda's.
get_target_property(fmt_library fmt::fmt LOCATION)
foreach(path "${OXCART_LIBUV_LIBRARY}" "${fmt_library}" "${OPENSSL_SSL_LIBRARY}")
  get_filename_component(folder "${path}" DIRECTORY)
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH "${folder}")
  endif()
endforeach()

# Copied after the link, so that the record always describes the extension beside it.
set(record "${CMAKE_CURRENT_BINARY_DIR}/_torch_build.json")
string(JSON build GET "${TORCH_JSON}" build)
file(CONFIGURE OUTPUT "${record}" CONTENT "${build}\n")
add_custom_command(TARGET _core POST_BUILD VERBATIM
                   COMMAND "${CMAKE_COMMAND}" -E copy "${record}" "${OXCART_PACKAGE_DIR}")

if(PROJECT_IS_TOP_LEVEL)
  include(../cmake/PythonPrefix.cmake)
endif()
