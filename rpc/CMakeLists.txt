oxcart_use_internals(base rpc)
oxcart_add_layer(oxcart_rpc rpc)
# libuv is public for the sake of its link option, which a host with policies older than
# CMake 3.17's would not get from a private dependency.
target_link_libraries(oxcart_rpc PUBLIC oxcart_base Threads::Threads oxcart::_libuv
                                 PRIVATE oxcart::_fmt OpenSSL::SSL ${CMAKE_DL_LIBS})
target_include_directories(oxcart_rpc SYSTEM PRIVATE "${OXCART_LIBUV_INCLUDE_DIR}")
