# Finds and imports a libtorch: the archive's folder, a wheel's torch/ or a conda prefix.
# Torch's own CMake package is not run: on a CUDA build it demands a CUDA toolkit.

include("${CMAKE_CURRENT_LIST_DIR}/HeaderView.cmake")

# Sets `root` to the libtorch that find_package(Torch) would take, or else to the first of the
# folders that follow, or leaves it empty.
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

# Sets `prefix` to the folder that holds include/. conda links a package's libraries in from there.
function(oxcart_torch_prefix prefix root)
  file(REAL_PATH "${root}/lib/libc10.so" libc10)
  get_filename_component(folder "${libc10}/../.." ABSOLUTE)
  set(${prefix} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to the group of `pattern` in the file at `path`, if there is a match.
function(oxcart_read_match result path pattern)
  if(EXISTS "${path}")
    file(STRINGS "${path}" line REGEX "${pattern}" LIMIT_COUNT 1)
    if(line MATCHES "${pattern}")
      set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Sets `build` to JSON with the fields of TorchBuild in _torch_check.py. The three layouts say
# more or less about themselves, so each field is read from the vaguest source to the most exact.
function(oxcart_read_torch_build build root)
  foreach(field version cuda commit cxx11_symbol)
    set(${field} "")
  endforeach()
  oxcart_read_match(version "${root}/share/cmake/Torch/TorchConfigVersion.cmake"
                    "^set\\(PACKAGE_VERSION \"(.+)\"")
  oxcart_read_match(version "${root}/build-version" "(.+)")
  oxcart_read_match(version "${root}/version.py" "^__version__ = '(.+)'")
  oxcart_read_match(cuda "${root}/lib/libc10_cuda.so" "^libcudart.*\\.so\\.([0-9]+)")
  oxcart_read_match(cuda "${root}/version.py" "^cuda.* = '(.+)'")
  oxcart_read_match(commit "${root}/build-hash" "(.+)")
  oxcart_read_match(commit "${root}/version.py" "^git_version = '(.+)'")
  oxcart_read_match(cxx11_symbol "${root}/lib/libc10.so" "(__cxx11)")

  set(accelerator "CPU only")
  if(cuda)
    set(accelerator "CUDA ${cuda}")
  elseif(EXISTS "${root}/lib/libc10_hip.so")
    set(accelerator ROCm)
  endif()
  string(SUBSTRING "${commit}" 0 12 commit)
  set(cxx11_abi false)
  if(cxx11_symbol)
    set(cxx11_abi true)
  endif()

  string(JSON json SET "{}" cxx11_abi ${cxx11_abi})
  foreach(field version accelerator commit)
    string(JSON json SET "${json}" ${field} "\"${${field}}\"")
  endforeach()
  set(${build} "${json}" PARENT_SCOPE)
endfunction()

# Defines oxcart::_torch, whose headers are linked from a subfolder of `views`.
function(oxcart_import_torch root build views)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/lib/libc10.so")
  add_library(oxcart::_torch INTERFACE IMPORTED)
  target_link_libraries(oxcart::_torch INTERFACE "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")
  string(JSON abi GET "${build}" cxx11_abi)
  target_compile_definitions(oxcart::_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=$<BOOL:${abi}>)

  # include/ also holds torch's copies of fmt and pybind11, which must stay out of sight.
  # The view is named after the build, so that another torch recompiles everything.
  oxcart_torch_prefix(prefix "${root}")
  set(include "${prefix}/include")
  string(MD5 build_id "${build}")
  set(view "${views}/torch-${build_id}")
  oxcart_expose_headers(oxcart::_torch "${view}" "${include}/ATen" "${include}/c10" "${include}/caffe2")
  file(GLOB headers "${include}/torch/*" "${include}/torch/csrc/api/include/torch/*")
  oxcart_link_into("${view}/torch" ${headers})
endfunction()

# Makes programs load torch's operators for GPUs, which no symbol refers to.
function(oxcart_load_torch_devices root)
  target_link_options(oxcart::_torch INTERFACE
                      "LINKER:--push-state,--no-as-needed,${root}/lib/libtorch.so,--pop-state")
  # The linker checks them against the first NCCL or cuDNN that it finds, such as a toolkit's older
  # one. Show it those that a wheel will load.
  oxcart_torch_prefix(prefix "${root}")
  file(GLOB folders "${prefix}/../nvidia/*/lib")
  list(TRANSFORM folders PREPEND "LINKER:-rpath-link,")
  target_link_options(oxcart::_torch INTERFACE ${folders})
endfunction()
