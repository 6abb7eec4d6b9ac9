# Finds a C++20 compiler and sets the flags that every target shares.

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  oxcart_stop("no working C++ compiler was found; run: sudo apt-get install g++")
endif()

set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of the Release build type")
enable_language(CXX)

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
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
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
  add_compile_options(-fsanitize=${OXCART_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -g1 -UNDEBUG)
  add_link_options(-fsanitize=${OXCART_SANITIZE})
endif()

# The base folder makes paths relative, so that clones and wheel builds share cached objects.
find_program(OXCART_CCACHE ccache)
if(OXCART_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${OXCART_CCACHE}")
endif()
