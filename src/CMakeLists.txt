oxcart_use_internals(rpc batching src)
oxcart_add_layer(oxcart oxcart::oxcart)

# The order matters. libtorch_cpu exports a libuv of its own, and the first on the link line wins.
target_link_libraries(oxcart PUBLIC oxcart::rpc libuv::libuv oxcart::batching)
