# Finds the system's libraries: Threads::Threads, fmt::fmt, OpenSSL::SSL and libuv::libuv.

find_package(Threads REQUIRED)

find_package(fmt 9 CONFIG QUIET)
if(NOT fmt_FOUND)
  oxcart_stop("fmt 9 or later was not found; run: sudo apt-get install libfmt-dev")
endif()

# The shared library, since Debian 12's static one is not position-independent.
find_library(LIBUV_LIBRARY libuv.so)
find_path(LIBUV_INCLUDE_DIR uv.h)
if(NOT LIBUV_LIBRARY OR NOT LIBUV_INCLUDE_DIR)
  oxcart_stop("libuv was not found; run: sudo apt-get install libuv1-dev")
endif()
add_library(libuv::libuv SHARED IMPORTED)
set_target_properties(libuv::libuv PROPERTIES IMPORTED_LOCATION "${LIBUV_LIBRARY}")
target_include_directories(libuv::libuv INTERFACE "${LIBUV_INCLUDE_DIR}")

find_package(OpenSSL 3 QUIET)
if(NOT OPENSSL_FOUND)
  oxcart_stop("OpenSSL 3 was not found; run: sudo apt-get install libssl-dev")
endif()
