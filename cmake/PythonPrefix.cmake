# Installs the C++ package inside the Python one, where oxcart.cmake_prefix_path points.

set(prefix "${OXCART_PACKAGE_DIR}/_prefix")
set(config_folder "${prefix}/${OXCART_CONFIG_FOLDER}")

# The environment's torch lies beside the package. A development build also knows where its own is.
file(RELATIVE_PATH beside "${config_folder}" "${OXCART_PACKAGE_DIR}/../torch")
set(hints "${CMAKE_CURRENT_BINARY_DIR}/TorchHints.cmake")
file(CONFIGURE OUTPUT "${hints}" @ONLY CONTENT [[
set(hints "${CMAKE_CURRENT_LIST_DIR}/@beside@" "@Torch_ROOT@")
]])
file(TOUCH "${hints}")  # Any configure may have changed the exported targets.

file(GLOB_RECURSE installed_sources CONFIGURE_DEPENDS
     ../base/*.h ../rpc/*.h ../tree/*.h ../batching/*.h ../src/*.h ../libtorch/*)
add_custom_command(
  OUTPUT "${config_folder}/TorchHints.cmake"
  COMMAND "${CMAKE_COMMAND}" -E rm -rf "${prefix}"
  COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR
          "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}"
  COMMAND "${CMAKE_COMMAND}" -E copy "${hints}" "${config_folder}"
  DEPENDS oxcart_base oxcart_rpc oxcart_tree oxcart_batching oxcart ${installed_sources}
          ${OXCART_CONFIG_FILES} "${hints}"
  COMMENT "Installing the C++ package into the Python package" VERBATIM)
add_custom_target(oxcart_python_prefix ALL DEPENDS "${config_folder}/TorchHints.cmake")
