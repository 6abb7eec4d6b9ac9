find_package(oxcart REQUIRED)

add_library(${name} STATIC ../../plain/pad.cc)
target_link_libraries(${name} PUBLIC oxcart::oxcart)
install(TARGETS ${name} EXPORT ${name})
install(EXPORT ${name} DESTINATION lib/cmake)
