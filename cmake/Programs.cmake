# The project's own programs. They see only the public headers, and are built only on request.

function(oxcart_add_program name folder)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name} PRIVATE oxcart::oxcart oxcart::_fmt)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
endfunction()

# Makes each file that matches `glob` the program PREFIX+STEM in `folder`, built by `group`.
function(oxcart_add_programs group glob prefix folder)
  add_custom_target(${group})
  file(GLOB sources CONFIGURE_DEPENDS "${glob}")
  foreach(source IN LISTS sources)
    get_filename_component(stem "${source}" NAME_WE)
    oxcart_add_program(${prefix}${stem} ${folder} "${source}")
    add_dependencies(${group} ${prefix}${stem})
  endforeach()
endfunction()

oxcart_add_programs(benchmarks "bench/*.cc" bench_ bench)
oxcart_add_programs(test_peers "tests/python/support/*_peer.cc" "" tests)

# A project of its own. Here it only gives clang-tidy its compile commands.
file(GLOB sources CONFIGURE_DEPENDS examples/cpp_service/*.cc)
if(sources)
  oxcart_add_program(cpp_service examples ${sources})
endif()

add_executable(cpp_actor EXCLUDE_FROM_ALL examples/cpp_actor/actor.cc)
target_link_libraries(cpp_actor PRIVATE oxcart::core)
set_target_properties(cpp_actor PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
