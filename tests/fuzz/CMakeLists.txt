# Each NAME.cc here becomes the libFuzzer executable fuzz_NAME. Without OXCART_FUZZ it is an object
# library that nothing builds, which gives clang-tidy its compile command.

oxcart_use_internals(base rpc batching src)

# The others use rpc/ alone. Each may include the private headers of its layer.
set(need_core serving tensors tree)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS sources)
  get_filename_component(name "${source}" NAME_WE)
  set(target fuzz_${name})
  set(layer oxcart_rpc)
  if(name IN_LIST need_core)
    set(layer oxcart)
  endif()
  set(library ${layer})
  if(name STREQUAL "tensors")
    set(library oxcart_libtorch)
  endif()
  if(NOT TARGET ${library})
    continue()
  endif()

  if(OXCART_FUZZ)
    add_executable(${target} "${source}")
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${target} OBJECT EXCLUDE_FROM_ALL "${source}")
  endif()
  target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:${layer},SOURCE_DIR>)
  target_link_libraries(${target} PRIVATE ${library} oxcart::_fmt)
endforeach()
