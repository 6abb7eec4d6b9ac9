#include <pybind11/pybind11.h>

#include "bindings.h"
#include "errors.h"
#include "modes.h"
#include "package.h"

PYBIND11_MODULE(_core, module) {
  namespace python = oxcart::python;
  module.doc() = "Oxcart's C++ core. Nothing here is public but what the package exports.";
  python::load_package();
  python::package().install_import_hook(pybind11::cpp_function(&python::call_deferring_exceptions));
  python::install_framework();
  python::register_error_translator();
  python::bind_log(module);
  python::bind_mailbox(module);
  python::bind_structures(module);
  python::bind_ragged(module);
  python::bind_batcher(module);
  python::bind_handlers(module);
  python::bind_run_queue(module);
  python::bind_future(module);
  python::bind_stream(module);
  python::bind_session(module);
  python::bind_peer(module);
  python::bind_gifts(module);
  python::bind_topics(module);
  python::bind_replay(module);
  python::bind_groups(module);
  python::bind_accumulator(module);
  python::bind_envs(module);
  python::bind_plain_steps(module);
  python::bind_unrolls(module);
  python::bind_inspection(module);
  python::bind_supervision(module);
  python::bind_process(module);
  python::install_accelerator();
}
