# A host's own fmt, of another major version than the system's: the one that torch ships.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/own_fmt")
file(CREATE_LINK "${TORCH_FOLDER}/include/fmt" "${PROJECT_BINARY_DIR}/own_fmt/fmt" SYMBOLIC)
add_library(fmt INTERFACE)
add_library(fmt::fmt ALIAS fmt)
target_include_directories(fmt INTERFACE "${PROJECT_BINARY_DIR}/own_fmt")
target_compile_definitions(fmt INTERFACE FMT_HEADER_ONLY)
