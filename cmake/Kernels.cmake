# Decides whether to build the CUDA kernels, says so, and sets OXCART_BACKEND to cuda or none.
# They bring their own CUDA runtime, so they need no torch, and work beside any.

# Sets `reason` to why the kernels cannot be built, or leaves it empty.
function(oxcart_find_nvcc reason)
  if(OXCART_KERNELS STREQUAL "OFF")
    set(${reason} "OXCART_KERNELS is OFF" PARENT_SCOPE)
    return()
  endif()

  # Enabling a language would fill a host's cache with our choice of compiler and architectures.
  if(NOT PROJECT_IS_TOP_LEVEL)
    set(${reason} "the host project has not enabled the language CUDA, version 12 or later" PARENT_SCOPE)
    if(CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
      set(${reason} "" PARENT_SCOPE)
    endif()
    return()
  endif()

  set(${reason} "no nvcc of CUDA 12 or later was found" PARENT_SCOPE)
  find_program(on_path nvcc NO_CACHE)
  file(GLOB installed "/usr/local/cuda/bin/nvcc" "/usr/local/cuda-*/bin/nvcc")
  set(candidates "$ENV{CUDA_HOME}/bin/nvcc" "${on_path}" ${installed})
  if(CMAKE_CUDA_COMPILER)
    set(candidates "${CMAKE_CUDA_COMPILER}")
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(candidates "$ENV{CUDACXX}")
  endif()
  foreach(nvcc IN LISTS candidates)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE version ERROR_QUIET)
    if(NOT version MATCHES "release ([0-9]+)\\." OR CMAKE_MATCH_1 LESS 12)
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

# Sets `result` to the architectures that were asked for, less those before sm_70, which lack
# __grid_constant__. If that leaves none, it is the first of each major version that nvcc has, whose
# code runs on the rest of that version, and PTX for the newest, which later GPUs compile.
function(oxcart_choose_architectures result)
  set(chosen "$ENV{CUDAARCHS}")
  if(DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(chosen "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
  set(too_old "^([1-6][0-9](-.*)?|all|all-major)$")
  list(FILTER chosen EXCLUDE REGEX "${too_old}")
  if(NOT chosen)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE listed
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[0-9]+" known "${listed}")
    list(FILTER known EXCLUDE REGEX "${too_old}")
    list(SORT known COMPARE NATURAL)
    set(chosen "")
    set(last_major 0)
    foreach(architecture IN LISTS known)
      math(EXPR major "${architecture} / 10")
      if(major GREATER last_major)
        list(APPEND chosen ${architecture}-real)
        set(newest ${architecture})
        set(last_major ${major})
      endif()
    endforeach()
    list(APPEND chosen ${newest}-virtual)
  endif()
  set(${result} "${chosen}" PARENT_SCOPE)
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
oxcart_choose_architectures(CMAKE_CUDA_ARCHITECTURES)
enable_language(CUDA)
find_package(CUDAToolkit QUIET REQUIRED)

# The static runtime looks for the driver only when it is called, so a machine needs no CUDA at all.
add_library(oxcart::_cuda INTERFACE IMPORTED)
target_link_libraries(oxcart::_cuda INTERFACE $<LINK_ONLY:CUDA::cudart_static>)
message(STATUS "oxcart: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}, "
               "built by ${CMAKE_CUDA_COMPILER} ${CMAKE_CUDA_COMPILER_VERSION}")
