oxcart_use_internals(base)
oxcart_add_layer(oxcart_base base)
target_link_libraries(oxcart_base PUBLIC Threads::Threads PRIVATE oxcart::_fmt)
oxcart_forbid_header(oxcart_base uv.h)
