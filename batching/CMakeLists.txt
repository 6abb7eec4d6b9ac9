oxcart_add_layer(oxcart_batching oxcart::batching)
target_link_libraries(oxcart_batching PUBLIC fmt::fmt Threads::Threads torch::cpu)
oxcart_forbid_header(oxcart_batching uv.h)
