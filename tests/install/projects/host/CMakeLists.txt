# A program with its own libuv loop, fmt and link to torch, linked in several ways.
cmake_minimum_required(VERSION 3.16)  # With its policies, fewer link options are passed on.
project(host CXX)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(../own_fmt.cmake)
set(TORCH_LIBRARIES "${TORCH_FOLDER}/lib/libtorch_cpu.so")
if(FIND_TORCH STREQUAL "before")
  find_package(Torch REQUIRED PATHS "${TORCH_FOLDER}")
endif()
find_package(oxcart REQUIRED)
if(FIND_TORCH STREQUAL "after")
  find_package(Torch REQUIRED)
endif()

add_library(objects OBJECT host.cc)
target_link_libraries(objects PRIVATE oxcart::oxcart fmt::fmt)
add_library(entry OBJECT main.cc)

add_executable(torch_first $<TARGET_OBJECTS:entry> $<TARGET_OBJECTS:objects>)
target_link_libraries(torch_first PRIVATE ${TORCH_LIBRARIES} oxcart::oxcart uv)

add_executable(oxcart_first $<TARGET_OBJECTS:entry> $<TARGET_OBJECTS:objects>)
target_link_libraries(oxcart_first PRIVATE oxcart::oxcart ${TORCH_LIBRARIES} uv)

add_library(plugin SHARED $<TARGET_OBJECTS:objects>)
target_link_libraries(plugin PRIVATE ${TORCH_LIBRARIES} oxcart::oxcart uv)
target_link_options(plugin PRIVATE LINKER:--no-undefined)
add_executable(in_shared_library $<TARGET_OBJECTS:entry>)
target_link_libraries(in_shared_library PRIVATE plugin)
