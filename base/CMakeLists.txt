add_library(oxcart_base INTERFACE)
target_include_directories(oxcart_base INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
