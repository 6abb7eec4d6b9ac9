oxcart_use_internals(rpc)
oxcart_add_layer(oxcart_rpc rpc)
target_link_libraries(oxcart_rpc PUBLIC Threads::Threads
                                 PRIVATE oxcart::_fmt oxcart::_libuv OpenSSL::SSL ${CMAKE_DL_LIBS})
