# Stops with one line. CMake wraps a message unless it starts with a space.
function(oxcart_stop line)
  message(FATAL_ERROR " oxcart: ${line}")
endfunction()

# Makes the current folder the static library `target`, with public headers in include/.
# Its users, here or once installed, call it oxcart::`name`.
function(oxcart_add_layer target name)
  add_library(${target} STATIC)
  add_library(oxcart::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  oxcart_add_sources(${target} "${CMAKE_CURRENT_SOURCE_DIR}")
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
  # The project's own targets have the standard from Compiler.cmake.
  if(PROJECT_IS_TOP_LEVEL)
    target_compile_features(${target} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
  else()
    target_compile_features(${target} INTERFACE cxx_std_20)
  endif()
endfunction()

# Lets the targets of the current folder include the headers that `layers` share within the project.
function(oxcart_use_internals)
  foreach(layer IN LISTS ARGN)
    include_directories("${PROJECT_SOURCE_DIR}/${layer}/internal")
  endforeach()
endfunction()

# Makes `header` an error in `target`, for headers that are on the compiler's default path.
function(oxcart_forbid_header target header)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/forbidden")
  file(CONFIGURE OUTPUT "${folder}/${header}" CONTENT "#error ${target} must not use ${header}\n")
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
