# Finds the system's libraries: Threads::Threads, oxcart::_fmt, OpenSSL::SSL and oxcart::_libuv.
# The installed package defines the same targets for itself.

find_package(Threads REQUIRED)

if(NOT TARGET fmt::fmt)  # A host project may have its own.
  find_package(fmt 9 CONFIG QUIET)
endif()
if(NOT TARGET fmt::fmt)
  oxcart_stop("fmt 9 or later was not found; run: sudo apt-get install libfmt-dev")
endif()
add_library(oxcart::_fmt INTERFACE IMPORTED)
target_link_libraries(oxcart::_fmt INTERFACE fmt::fmt)

include("${CMAKE_CURRENT_LIST_DIR}/package/Libuv.cmake")
oxcart_import_libuv()
find_path(OXCART_LIBUV_INCLUDE_DIR uv.h)
if(NOT TARGET oxcart::_libuv OR NOT OXCART_LIBUV_INCLUDE_DIR)
  oxcart_stop("libuv was not found; run: sudo apt-get install libuv1-dev")
endif()

find_package(OpenSSL 3 QUIET)
if(NOT OPENSSL_FOUND)
  oxcart_stop("OpenSSL 3 was not found; run: sudo apt-get install libssl-dev")
endif()
