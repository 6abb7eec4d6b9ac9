# What `cmake --install` gives: static libraries, public headers, the libtorch adapter's sources
# and the package for find_package.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(OXCART_CONFIG_FOLDER "${CMAKE_INSTALL_LIBDIR}/cmake/oxcart")
set(generated "${PROJECT_BINARY_DIR}/package")

function(oxcart_install_layers export)
  install(TARGETS ${ARGN} EXPORT ${export} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT ${export} NAMESPACE oxcart:: DESTINATION "${OXCART_CONFIG_FOLDER}")
  foreach(layer IN LISTS ARGN)
    get_target_property(folder ${layer} SOURCE_DIR)
    install(DIRECTORY "${folder}/include/" TYPE INCLUDE FILES_MATCHING PATTERN "*.h")
  endforeach()
endfunction()

# Installs the file of the imported `target` as `name`, for a machine that lacks that version.
function(oxcart_install_dependency target name)
  get_target_property(path ${target} LOCATION)
  file(REAL_PATH "${path}" path)
  install(FILES "${path}" DESTINATION "${CMAKE_INSTALL_LIBDIR}/oxcart" RENAME "${name}")
endfunction()

# The adapter is installed as sources, with the core's internal headers that it needs.
function(oxcart_install_adapter destination)
  install(DIRECTORY libtorch/include/ TYPE INCLUDE FILES_MATCHING PATTERN "*.h")
  install(DIRECTORY libtorch DESTINATION "${destination}" FILES_MATCHING PATTERN "*.h" PATTERN "*.cc"
          PATTERN include EXCLUDE PATTERN internal EXCLUDE)
  file(GLOB internals "${PROJECT_SOURCE_DIR}/*/internal")
  install(DIRECTORY ${internals} DESTINATION "${destination}" FILES_MATCHING PATTERN "*.h")
endfunction()

oxcart_install_layers(oxcart-rpc-targets oxcart_base oxcart_rpc)
set(default_component rpc)
if(NOT OXCART_RPC_ONLY)
  oxcart_install_layers(oxcart-core-targets oxcart_tree oxcart_batching oxcart)
  set(default_component core)
  oxcart_install_adapter("${CMAKE_INSTALL_DATADIR}/oxcart")
  file(RELATIVE_PATH sources_from_config "/${OXCART_CONFIG_FOLDER}" "/${CMAKE_INSTALL_DATADIR}/oxcart")
endif()
if(OXCART_BACKEND STREQUAL "cuda")
  oxcart_install_dependency(CUDA::cudart_static libcudart_static.a)
endif()

# A shared fmt's name holds its version, so the system's copy serves if there is one.
get_target_property(fmt_path fmt::fmt LOCATION)
get_filename_component(fmt_file "${fmt_path}" NAME)
if(fmt_file MATCHES "^.+\\.so\\.[0-9]+")
  set(fmt_file "${CMAKE_MATCH_0}")
else()
  set(fmt_search NO_DEFAULT_PATH)
endif()
oxcart_install_dependency(fmt::fmt "${fmt_file}")
configure_file(cmake/oxcart-config.cmake.in "${generated}/oxcart-config.cmake" @ONLY)

set(version_source "${PROJECT_SOURCE_DIR}/python/oxcart/__init__.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_source}")
file(STRINGS "${version_source}" version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
write_basic_package_version_file("${generated}/oxcart-config-version.cmake"
                                 VERSION ${version} COMPATIBILITY SameMajorVersion)

file(GLOB OXCART_CONFIG_FILES CONFIGURE_DEPENDS cmake/package/*.cmake)
list(APPEND OXCART_CONFIG_FILES "${generated}/oxcart-config.cmake"
                                "${generated}/oxcart-config-version.cmake")
install(FILES ${OXCART_CONFIG_FILES} DESTINATION "${OXCART_CONFIG_FOLDER}")
