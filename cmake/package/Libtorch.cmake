# Finds and imports a libtorch: the archive's folder, a wheel's torch/ or a conda prefix.
# Torch's own CMake package is not run: on a CUDA build it demands a CUDA toolkit.

include("${CMAKE_CURRENT_LIST_DIR}/HeaderView.cmake")

# Defines oxcart::_torch, or sets `problem` to why it cannot. It takes the libtorch that
# find_package(Torch) would, or else the first of the folders that follow, and sets Torch_DIR so
# that a later find_package(Torch) gets the same one.
function(oxcart_import_torch problem)
  set(${problem} "" PARENT_SCOPE)
  if(TARGET oxcart::_torch)
    return()
  endif()
  oxcart_find_torch(root ${ARGN})
  if(NOT root)
    set(${problem} "no libtorch was found; add its folder, or a wheel's torch/, to CMAKE_PREFIX_PATH"
        PARENT_SCOPE)
    return()
  endif()

  # conda links a package's libraries in from the prefix that holds include/.
  file(REAL_PATH "${root}/lib/libc10.so" libc10)
  get_filename_component(prefix "${libc10}/../.." ABSOLUTE)
  file(STRINGS "${root}/share/cmake/Torch/TorchConfigVersion.cmake" line REGEX "^set\\(PACKAGE_VERSION ")
  string(REGEX MATCH "[0-9]+[.0-9]*" version "${line}")
  file(STRINGS "${libc10}" cxx11_symbol REGEX __cxx11 LIMIT_COUNT 1)
  if(version VERSION_LESS 2.11)
    set(${problem} "torch ${version} in ${root} is too old; 2.11 or later is needed" PARENT_SCOPE)
  elseif(NOT EXISTS "${prefix}/include/ATen")
    set(${problem} "torch has no headers in ${prefix}/include; install it with pip or conda" PARENT_SCOPE)
  elseif(NOT cxx11_symbol)
    set(${problem} "torch in ${root} has the pre-C++11 ABI; use a build with the C++11 ABI" PARENT_SCOPE)
  else()
    oxcart_define_torch("${root}" "${prefix}" "${version}")
    set(Torch_DIR "${root}/share/cmake/Torch" PARENT_SCOPE)
  endif()
endfunction()

function(oxcart_find_torch root)
  list(PREPEND CMAKE_PREFIX_PATH ${Torch_DIR} ${Torch_ROOT} $ENV{Torch_ROOT})
  find_path(oxcart_torch_config TorchConfig.cmake HINTS ENV Torch_DIR ${ARGN}
            PATH_SUFFIXES share/cmake/Torch Torch NO_CACHE)
  set(found "")
  if(oxcart_torch_config)
    get_filename_component(found "${oxcart_torch_config}/../../.." ABSOLUTE)
  endif()
  if(NOT EXISTS "${found}/lib/libc10.so")
    set(found "")
  endif()
  set(${root} "${found}" PARENT_SCOPE)
endfunction()

function(oxcart_define_torch root prefix version)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/lib/libc10.so")
  add_library(oxcart::_torch INTERFACE IMPORTED)
  target_link_libraries(oxcart::_torch INTERFACE "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")
  target_compile_definitions(oxcart::_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=1)

  # include/ also holds torch's copies of fmt and pybind11, which must stay out of sight.
  # The view is named after the version, so that another torch recompiles everything.
  set(include "${prefix}/include")
  set(view "${CMAKE_BINARY_DIR}/CMakeFiles/oxcart-include/torch-${version}")
  oxcart_expose_headers(oxcart::_torch "${view}" "${include}/ATen" "${include}/c10" "${include}/caffe2")
  file(GLOB headers "${include}/torch/*" "${include}/torch/csrc/api/include/torch/*")
  oxcart_link_into("${view}/torch" ${headers})

  # libtorch.so loads torch's operators for GPUs, which no symbol refers to.
  target_link_options(oxcart::_torch INTERFACE
                      "LINKER:--push-state,--no-as-needed,${root}/lib/libtorch.so,--pop-state")
  # The linker checks them against the first NCCL or cuDNN that it finds, such as a toolkit's older
  # one. Show it those that a wheel will load.
  file(GLOB folders "${prefix}/../nvidia/*/lib")
  list(TRANSFORM folders PREPEND "LINKER:-rpath-link,")
  target_link_options(oxcart::_torch INTERFACE ${folders})
endfunction()
