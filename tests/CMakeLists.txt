oxcart_use_internals(base rpc batching src)
find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  oxcart_stop("GoogleTest was not found; run: sudo apt-get install libgtest-dev libgmock-dev")
endif()

add_custom_target(cpp_tests)
# Optimising the tests' own code would take far longer than running it does.
add_compile_options(-O0)

# Builds tests/<name> as <name>_test, which may include the private headers of `layer`.
function(oxcart_add_test name layer)
  set(target ${name}_test)
  add_executable(${target} EXCLUDE_FROM_ALL sanitizer.cc)
  oxcart_add_sources(${target} "${CMAKE_CURRENT_SOURCE_DIR}/${name}")
  target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:${layer},SOURCE_DIR>)
  target_link_libraries(${target} PRIVATE ${layer} oxcart::_fmt GTest::gmock_main)
  add_dependencies(cpp_tests ${target})
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  set_tests_properties(${target} PROPERTIES TIMEOUT 600)
endfunction()

oxcart_add_test(rpc oxcart_rpc)
if(NOT OXCART_RPC_ONLY)
  oxcart_add_test(batching oxcart_batching)
  set(seeds 500)
  set(level -O2)
  if(OXCART_SANITIZE)
    set(seeds 100)
    set(level -Og)
  endif()
  # The exception: it simulates millions of calls.
  set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/unity/batching_test_traffic_1.cc"
                              PROPERTIES COMPILE_OPTIONS ${level})
  oxcart_add_test(runtime oxcart)
  target_link_options(runtime_test PRIVATE LINKER:--wrap=_Znwm)  # See runtime/wire.h.

  add_executable(simulator EXCLUDE_FROM_ALL)
  oxcart_add_sources(simulator "${CMAKE_CURRENT_SOURCE_DIR}/simulator")
  target_include_directories(simulator PRIVATE $<TARGET_PROPERTY:oxcart_rpc,SOURCE_DIR>
                                               $<TARGET_PROPERTY:oxcart,SOURCE_DIR>)
  target_link_libraries(simulator PRIVATE oxcart::core oxcart::_fmt)
  add_dependencies(cpp_tests simulator)
  add_test(NAME simulator COMMAND simulator ${seeds})
  set_tests_properties(simulator PROPERTIES TIMEOUT 600)
endif()
if(TARGET oxcart_libtorch)
  oxcart_add_test(libtorch oxcart_libtorch)
  target_include_directories(libtorch_test PRIVATE ../batching ../src)
  target_link_options(libtorch_test PRIVATE LINKER:--wrap=_Znwm)
endif()
