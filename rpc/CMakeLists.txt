oxcart_use_internals(rpc)
oxcart_add_layer(oxcart_rpc oxcart::rpc)
target_link_libraries(oxcart_rpc PUBLIC fmt::fmt Threads::Threads
                                 PRIVATE libuv::libuv OpenSSL::SSL ${CMAKE_DL_LIBS})
