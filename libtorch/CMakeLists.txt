include(../cmake/package/Libtorch.cmake)
include(../cmake/package/Adapter.cmake)

oxcart_import_torch(problem)
if(problem AND PROJECT_IS_TOP_LEVEL)
  oxcart_stop("${problem}")
elseif(problem)
  oxcart_add_missing_adapter("${problem}")
  return()
endif()

file(GLOB internals "${PROJECT_SOURCE_DIR}/*/internal")
oxcart_add_adapter("${CMAKE_CURRENT_SOURCE_DIR}" ${internals})
target_include_directories(oxcart_libtorch_batching PUBLIC include)
# A user who compiles the adapter may lack these.
foreach(target oxcart_libtorch_batching oxcart_libtorch)
  oxcart_forbid_header(${target} uv.h)
  oxcart_forbid_header(${target} fmt/format.h)
endforeach()
