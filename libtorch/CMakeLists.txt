oxcart_use_internals(base rpc batching src)

function(oxcart_add_adapter target name folder)
  add_library(${target} STATIC)
  add_library(oxcart::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  oxcart_add_sources(${target} "${CMAKE_CURRENT_SOURCE_DIR}/${folder}")
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                       PRIVATE ../batching ../src)
  target_compile_definitions(${target} PUBLIC OXCART_LIBTORCH)
  target_link_libraries(${target} PUBLIC ${ARGN} oxcart::_torch PRIVATE oxcart::_fmt)
endfunction()

oxcart_add_adapter(oxcart_libtorch_batching batching batching oxcart_batching)
oxcart_add_adapter(oxcart_libtorch oxcart peer oxcart_libtorch_batching oxcart)
