# Defines oxcart::_libuv, if libuv is found.
function(oxcart_import_libuv)
  # The shared library, since Debian 12's static one is not position-independent.
  find_library(OXCART_LIBUV_LIBRARY libuv.so DOC "The libuv of the whole program")
  if(NOT OXCART_LIBUV_LIBRARY OR TARGET oxcart::_libuv)
    return()
  endif()
  add_library(oxcart::_libuv INTERFACE IMPORTED)
  target_link_libraries(oxcart::_libuv INTERFACE "${OXCART_LIBUV_LIBRARY}")
  # libtorch_cpu exports part of a libuv of its own, and the first on the link line wins.
  # Options come before all libraries, in whatever order a host names those.
  target_link_options(oxcart::_libuv INTERFACE
    "LINKER:--push-state,--no-as-needed,--whole-archive,${OXCART_LIBUV_LIBRARY},--pop-state")
endfunction()
