oxcart_use_internals(base)
oxcart_add_layer(oxcart_tree tree)
target_link_libraries(oxcart_tree PUBLIC oxcart_base Threads::Threads PRIVATE oxcart::_fmt)
oxcart_forbid_header(oxcart_tree uv.h)
