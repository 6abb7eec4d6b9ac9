# Decides whether to build the CUDA kernels, says so, and sets OXCART_BACKEND to cuda or none.

# Sets `reason` to why the kernels cannot be built, or leaves it empty.
function(oxcart_find_nvcc reason)
  string(JSON accelerator GET "${TORCH_BUILD}" accelerator)
  if(OXCART_KERNELS STREQUAL "OFF")
    set(${reason} "OXCART_KERNELS is OFF" PARENT_SCOPE)
    return()
  elseif(NOT accelerator MATCHES "^CUDA ([0-9]+)")
    set(${reason} "torch is not a CUDA build" PARENT_SCOPE)
    return()
  endif()
  set(major ${CMAKE_MATCH_1})

  # Enabling a language would fill a host's cache with our choice of compiler and architectures.
  if(NOT PROJECT_IS_TOP_LEVEL)
    set(${reason} "the host project has not enabled the language CUDA, version ${major}" PARENT_SCOPE)
    if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^${major}\\.")
      set(${reason} "" PARENT_SCOPE)
    endif()
    return()
  endif()

  set(${reason} "no nvcc of CUDA ${major}, torch's version, was found" PARENT_SCOPE)
  find_program(on_path nvcc NO_CACHE)
  file(GLOB installed "/usr/local/cuda/bin/nvcc" "/usr/local/cuda-${major}*/bin/nvcc")
  set(candidates "$ENV{CUDA_HOME}/bin/nvcc" "${on_path}" ${installed})
  if(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(candidates "$ENV{CUDACXX}")
  endif()
  foreach(nvcc IN LISTS candidates)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE version ERROR_QUIET)
    if(NOT version MATCHES "release ${major}\\.")
      continue()
    endif()
    # nvcc refuses a host compiler that is newer than itself, which must not stop an install.
    set(probe "${PROJECT_BINARY_DIR}/probe.cu")
    file(WRITE "${probe}" "__global__ void probe() {}\n")
    execute_process(COMMAND "${nvcc}" -std=c++20 -ccbin "${CMAKE_CXX_COMPILER}" -c "${probe}"
                            -o "${probe}.o"
                    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    if(failed)
      set(${reason} "${nvcc} does not work with ${CMAKE_CXX_COMPILER}" PARENT_SCOPE)
      continue()
    endif()
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "")
    set(${reason} "" PARENT_SCOPE)
    return()
  endforeach()
endfunction()

oxcart_find_nvcc(why_not)
if(why_not AND OXCART_KERNELS STREQUAL "REQUIRED")
  oxcart_stop("the CUDA kernels are required, but ${why_not}")
elseif(why_not)
  set(OXCART_BACKEND none)
  message(STATUS "oxcart: no CUDA kernels, because ${why_not}. "
                 "CUDA tensors go through torch's own operators.")
  return()
endif()

set(OXCART_BACKEND cuda)
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES all-major)
endif()
enable_language(CUDA)
# The static runtime, so that the extension needs no library that torch has not loaded.
find_package(CUDAToolkit QUIET REQUIRED)

add_library(oxcart::_cuda INTERFACE IMPORTED)
target_link_libraries(oxcart::_cuda INTERFACE "${OXCART_TORCH_ROOT}/lib/libc10_cuda.so"
                                              $<LINK_ONLY:CUDA::cudart_static>)
message(STATUS "oxcart: CUDA kernels, built by ${CMAKE_CUDA_COMPILER} ${CMAKE_CUDA_COMPILER_VERSION}")
