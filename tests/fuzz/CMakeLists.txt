# Each NAME.cc here becomes the libFuzzer executable fuzz_NAME. Without OXCART_FUZZ it is an object
# library that nothing builds, which gives clang-tidy its compile command.

oxcart_use_internals(base rpc batching src)

set(need_torch tree)  # The others use rpc/ alone, and may include its private headers.

file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME_WE)
  set(target fuzz_${name})
  set(layer oxcart_rpc)
  if(name IN_LIST need_torch)
    set(layer oxcart)
  endif()
  if(NOT TARGET ${layer})
    continue()
  endif()

  if(OXCART_FUZZ)
    add_executable(${target} "${source}")
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${target} OBJECT EXCLUDE_FROM_ALL "${source}")
  endif()
  target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:${layer},SOURCE_DIR>)
  target_link_libraries(${target} PRIVATE ${layer} oxcart::_fmt)
endforeach()
