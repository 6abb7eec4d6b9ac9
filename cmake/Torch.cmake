# Defines oxcart::_torch, from the torch that Python imports or else from a libtorch.
# Sets OXCART_TORCH_ROOT to its folder and TORCH_BUILD to its description.

include("${CMAKE_CURRENT_LIST_DIR}/package/Libtorch.cmake")

if(OXCART_PYTHON)
  include("${CMAKE_CURRENT_LIST_DIR}/Python.cmake")
  string(JSON OXCART_TORCH_ROOT GET "${TORCH_JSON}" root)
else()
  oxcart_find_torch(OXCART_TORCH_ROOT)
  if(NOT OXCART_TORCH_ROOT)
    oxcart_stop("no libtorch was found; add its folder, or a wheel's torch/, to CMAKE_PREFIX_PATH")
  endif()
endif()

oxcart_read_torch_build(TORCH_BUILD "${OXCART_TORCH_ROOT}")
string(JSON torch_version GET "${TORCH_BUILD}" version)
if(torch_version VERSION_LESS 2.11)
  oxcart_stop("torch ${torch_version} in ${OXCART_TORCH_ROOT} is too old; 2.11 or later is needed")
endif()
oxcart_torch_prefix(OXCART_TORCH_PREFIX "${OXCART_TORCH_ROOT}")
if(NOT EXISTS "${OXCART_TORCH_PREFIX}/include/ATen")
  oxcart_stop("torch has no headers in ${OXCART_TORCH_PREFIX}/include; install it with pip or conda")
endif()

oxcart_import_torch("${OXCART_TORCH_ROOT}" "${TORCH_BUILD}" "${PROJECT_BINARY_DIR}/include")
if(NOT PROJECT_IS_TOP_LEVEL)
  oxcart_load_torch_devices("${OXCART_TORCH_ROOT}")
endif()
