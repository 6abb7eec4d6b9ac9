cmake_minimum_required(VERSION 3.23)
project(service LANGUAGES CXX)

find_package(oxcart REQUIRED)

add_executable(service service.cc)
target_link_libraries(service PRIVATE oxcart::oxcart)
