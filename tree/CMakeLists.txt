oxcart_use_internals(base batching)
oxcart_add_layer(oxcart_tree tree)
target_include_directories(oxcart_tree PRIVATE ../batching)
target_link_libraries(oxcart_tree PUBLIC oxcart_base oxcart_batching oxcart::_torch PRIVATE oxcart::_fmt)
