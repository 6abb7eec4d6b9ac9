#include <pybind11/pybind11.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "bindings.h"
#include "oxcart/batching/kernel_launcher.h"
#include "oxcart/rpc/build_info.h"

namespace oxcart::python {
namespace {

// For the child of a main thread. It acts at once, and on a stopped process too.
void die_with_parent(pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
}

py::dict build_info() {
  return py::dict(py::arg("libuv_path") = rpc::libuv_path(),
                  py::arg("libuv_version") = rpc::libuv_version(),
                  py::arg("openssl_version") = rpc::openssl_version(),
                  py::arg("protocol_version") = rpc::protocol_version(),
                  py::arg("cuda_kernels") = built_kernel_launcher() != nullptr);
}

}  // namespace

void bind_process(py::module_& module) {
  module.def("die_with_parent", &die_with_parent);
  module.def("build_info", &build_info);
}

}  // namespace oxcart::python
