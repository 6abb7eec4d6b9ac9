oxcart_use_internals(base batching)
oxcart_add_layer(oxcart_batching core_batching)
target_link_libraries(oxcart_batching PUBLIC oxcart_tree Threads::Threads PRIVATE oxcart::_fmt)
oxcart_forbid_header(oxcart_batching uv.h)

# A target of its own, so that the layer's other objects are the same with or without a toolkit.
file(GLOB backend_source "backends/${OXCART_BACKEND}/copy_kernel.*")
add_library(oxcart_backend OBJECT ${backend_source})
target_include_directories(oxcart_backend PRIVATE .)
target_sources(oxcart_batching PRIVATE $<TARGET_OBJECTS:oxcart_backend>)
if(OXCART_BACKEND STREQUAL "cuda")
  target_link_libraries(oxcart_batching PRIVATE oxcart::_cuda)
endif()
