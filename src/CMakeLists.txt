oxcart_use_internals(base rpc batching src)
oxcart_add_layer(oxcart core)
target_link_libraries(oxcart PUBLIC oxcart::rpc oxcart_batching PRIVATE oxcart::_fmt OpenSSL::SSL)
