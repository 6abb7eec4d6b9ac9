# Gives targets their sources, as a unity build unless OXCART_UNITY is off.
#
# Most of a file's time goes into headers, which a unity file reads once. CMake's own UNITY_BUILD
# includes sources by absolute path, so ccache could share nothing between checkouts, and the
# libraries would name the folder that they were built in.

# Adds every .cc file under `root` to `target`, but those in backends/, of which it picks one.
function(oxcart_add_sources target root)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.cc")
  list(FILTER sources EXCLUDE REGEX "^backends/")
  target_include_directories(${target} PRIVATE "${root}")
  if(DEFINED OXCART_UNITY AND NOT OXCART_UNITY)
    list(TRANSFORM sources PREPEND "${root}/")
    target_sources(${target} PRIVATE ${sources})
    return()
  endif()

  # GCC stops inlining once a large file has grown by 40%, which leaves out what a call runs.
  target_compile_options(${target} PRIVATE
                         $<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=large-unit-insns=1000000>)

  # A unit never spans folders, so file-local names need to differ only within a folder.
  set(files_per_unit 16)
  set(units "")
  foreach(source IN LISTS sources)
    get_filename_component(folder "${target}/${source}" DIRECTORY)
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    list(LENGTH files_in_${folder} earlier)
    list(APPEND files_in_${folder} "${source}")
    math(EXPR part "${earlier} / ${files_per_unit} + 1")
    list(APPEND units ${folder}_${part})
    string(APPEND text_of_${folder}_${part}
           "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(path "${CMAKE_CURRENT_BINARY_DIR}/unity/${unit}.cc")
    file(CONFIGURE OUTPUT "${path}" CONTENT "${text_of_${unit}}")
    target_sources(${target} PRIVATE "${path}")
  endforeach()
endfunction()
