# Finds a C++20 compiler and sets the flags that every target shares.

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  oxcart_stop("no working C++ compiler was found; run: sudo apt-get install g++")
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type")
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of the Release build type")
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
enable_language(CXX)

# Either of these adds a flag that could override ours, so a host's older standard stops here.
foreach(language CXX CUDA)
  if(DEFINED CMAKE_${language}_STANDARD OR DEFINED CMAKE_${language}_EXTENSIONS)
    set(CMAKE_${language}_STANDARD 20)
  endif()
endforeach()

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -std=c++20)
check_cxx_source_compiles([[
  #include <concepts>
  #include <span>
  int main() { return std::integral<int> ? std::span<int>().size() : 1; }
]] OXCART_HAS_CXX20)
unset(CMAKE_REQUIRED_FLAGS)
if(NOT OXCART_HAS_CXX20)
  unset(OXCART_HAS_CXX20 CACHE)
  oxcart_stop("${CMAKE_CXX_COMPILER} lacks C++20; install g++ 12 or later and set CXX to it")
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Not CMAKE_CXX_STANDARD: CMake's versions place its flag differently, which defeats ccache.
add_compile_options(-std=c++20 "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

if(OXCART_FUZZ)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    oxcart_stop("OXCART_FUZZ needs clang; run: make fuzz")
  endif()
  if(NOT OXCART_SANITIZE)
    set(OXCART_SANITIZE address,undefined)
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link)
  # The address sanitizer misses an index that is past the size but within the capacity.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()

if(OXCART_SANITIZE)
  # -Og compiles in half the time of -O1, which only a fuzzer wins back.
  add_compile_options($<IF:$<BOOL:${OXCART_FUZZ}>,-O1,-Og>)
  add_compile_options(-fsanitize=${OXCART_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1 -UNDEBUG)
  add_link_options(-fsanitize=${OXCART_SANITIZE})
  add_compile_definitions(OXCART_SANITIZED)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()  # How objects are cached is for the host to say.
endif()

# Paths are made relative, so that clones and wheel builds share cached objects, and so that the
# installed libraries name neither tree. ccache does that for a build folder among the sources.
find_program(OXCART_CCACHE ccache)
set(paths_are_relative OFF)
if(OXCART_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${OXCART_CCACHE}")
  cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${PROJECT_BINARY_DIR}" paths_are_relative)
endif()
if(NOT paths_are_relative)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>"
                      "$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_BINARY_DIR}/=>")
endif()
