# Gives `target` the files and folders that follow as system headers, and nothing that lies beside
# them. They are linked from `view`, so compile commands, and with them ccache's keys, do not depend
# on where a package is installed.
function(oxcart_expose_headers target view)
  file(REMOVE_RECURSE "${view}")
  oxcart_link_into("${view}" ${ARGN})
  target_include_directories(${target} SYSTEM INTERFACE "${view}")
endfunction()

function(oxcart_link_into folder)
  file(MAKE_DIRECTORY "${folder}")
  foreach(path IN LISTS ARGN)
    get_filename_component(name "${path}" NAME)
    file(CREATE_LINK "${path}" "${folder}/${name}" SYMBOLIC)
  endforeach()
endfunction()
