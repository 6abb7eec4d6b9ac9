# libtorch has no stable C++ ABI, so the adapter to it is compiled in each project that uses it.

include("${CMAKE_CURRENT_LIST_DIR}/Sources.cmake")

# Defines oxcart::batching and oxcart::oxcart from the adapter's sources in `folder`. The folders
# that follow hold the core's internal headers. oxcart::_torch and oxcart::core must exist.
function(oxcart_add_adapter folder)
  oxcart_add_adapter_library(oxcart_libtorch_batching batching "${folder}/batching" ${ARGN})
  target_link_libraries(oxcart_libtorch_batching PUBLIC oxcart::core_batching oxcart::_torch)
  oxcart_add_adapter_library(oxcart_libtorch oxcart "${folder}/peer" ${ARGN})
  target_link_libraries(oxcart_libtorch PUBLIC oxcart_libtorch_batching oxcart::core)
endfunction()

function(oxcart_add_adapter_library target name sources)
  add_library(${target} STATIC EXCLUDE_FROM_ALL)
  oxcart_add_sources(${target} "${sources}")
  target_include_directories(${target} PRIVATE ${ARGN})
  target_compile_definitions(${target} PUBLIC OXCART_LIBTORCH)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                             VISIBILITY_INLINES_HIDDEN ON)
  oxcart_name_adapter(${name} ${target})
endfunction()

# A project that uses only oxcart::core needs no libtorch. One that links to the adapter's targets
# stops with an error that quotes the name of a missing target, and that name holds the `problem`.
function(oxcart_add_missing_adapter problem)
  string(REPLACE ";" ":" problem "${problem}")
  oxcart_name_adapter(batching "oxcart::_torch (${problem})")
  oxcart_name_adapter(oxcart "oxcart::_torch (${problem})")
endfunction()

# Not an alias, or a user's library that links to it could not be exported.
function(oxcart_name_adapter name library)
  if(NOT TARGET oxcart::${name})
    add_library(oxcart::${name} INTERFACE IMPORTED GLOBAL)
  endif()
  set_target_properties(oxcart::${name} PROPERTIES INTERFACE_LINK_LIBRARIES "${library}")
endfunction()
