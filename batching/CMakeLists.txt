oxcart_add_layer(oxcart_batching oxcart::batching)
target_link_libraries(oxcart_batching PUBLIC fmt::fmt Threads::Threads torch::cpu)
oxcart_forbid_header(oxcart_batching uv.h)

# A target of its own, so that the layer's other objects are the same with or without a toolkit.
add_library(oxcart_backend OBJECT backends/${OXCART_BACKEND}/backend.cc)
target_include_directories(oxcart_backend PRIVATE . include)
target_link_libraries(oxcart_backend PRIVATE torch::cpu)
target_sources(oxcart_batching PRIVATE $<TARGET_OBJECTS:oxcart_backend>)
if(OXCART_BACKEND STREQUAL "cuda")
  target_sources(oxcart_backend PRIVATE backends/cuda/copy_kernel.cu)
  target_link_libraries(oxcart_backend PRIVATE CUDA::cudart_static)
  target_link_libraries(oxcart_batching PRIVATE torch::c10_cuda $<LINK_ONLY:CUDA::cudart_static>)
endif()
