oxcart_add_layer(oxcart_batching oxcart::batching)
target_link_libraries(oxcart_batching PUBLIC fmt::fmt Threads::Threads torch::cpu)
oxcart_forbid_header(oxcart_batching uv.h)

target_sources(oxcart_batching PRIVATE backends/${OXCART_BACKEND}/backend.cc)
if(OXCART_BACKEND STREQUAL "cuda")
  target_sources(oxcart_batching PRIVATE backends/cuda/copy_kernel.cu)
  target_link_libraries(oxcart_batching PRIVATE torch::c10_cuda CUDA::cudart_static)
endif()
