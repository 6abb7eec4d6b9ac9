# Stops with one line. CMake wraps a message unless it starts with a space.
function(oxcart_stop line)
  message(FATAL_ERROR " oxcart: ${line}")
endfunction()

# Adds every .cc file under `folder` to `target`, but those in backends/, of which it picks one.
function(oxcart_add_sources target folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${folder}/*.cc")
  list(FILTER sources EXCLUDE REGEX "/batching/backends/")
  target_sources(${target} PRIVATE ${sources})
endfunction()

# Makes the current folder the static library `target`, with public headers in include/.
function(oxcart_add_layer target alias)
  add_library(${target} STATIC)
  add_library(${alias} ALIAS ${target})
  oxcart_add_sources(${target} "${CMAKE_CURRENT_SOURCE_DIR}")
  target_include_directories(${target} PUBLIC include PRIVATE .)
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

# Gives `target` the named subfolders of `source` as system headers, and nothing else in it.
# They are linked from `view` in the build folder, so compile commands, and with them ccache's
# keys, do not depend on where a package is installed.
function(oxcart_expose_headers target view source)
  set(folder "${PROJECT_BINARY_DIR}/include/${view}")
  file(MAKE_DIRECTORY "${folder}")
  foreach(name IN LISTS ARGN)
    file(CREATE_LINK "${source}/${name}" "${folder}/${name}" SYMBOLIC)
  endforeach()
  target_include_directories(${target} SYSTEM INTERFACE "${folder}")
endfunction()
