oxcart_use_internals(rpc batching src)
oxcart_add_layer(oxcart oxcart)
target_link_libraries(oxcart PUBLIC oxcart::rpc oxcart::batching PRIVATE oxcart::_fmt)
