cmake_minimum_required(VERSION 3.23)
project(actor LANGUAGES CXX)

find_package(oxcart REQUIRED COMPONENTS core)

add_executable(actor actor.cc)
target_link_libraries(actor PRIVATE oxcart::core)
