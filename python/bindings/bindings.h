#pragma once

#include <pybind11/pybind11.h>

// Each adds one topic to the module. python/oxcart/_core.pyi describes the result.

namespace oxcart::python {

void bind_log(pybind11::module_& module);
void bind_mailbox(pybind11::module_& module);
void bind_structures(pybind11::module_& module);
void bind_ragged(pybind11::module_& module);
void bind_batcher(pybind11::module_& module);
void bind_handlers(pybind11::module_& module);
void bind_run_queue(pybind11::module_& module);
void bind_future(pybind11::module_& module);
void bind_stream(pybind11::module_& module);
void bind_session(pybind11::module_& module);
void bind_peer(pybind11::module_& module);
void bind_gifts(pybind11::module_& module);
void bind_topics(pybind11::module_& module);
void bind_replay(pybind11::module_& module);
void bind_groups(pybind11::module_& module);
void bind_accumulator(pybind11::module_& module);
void bind_envs(pybind11::module_& module);
void bind_plain_steps(pybind11::module_& module);
void bind_unrolls(pybind11::module_& module);
void bind_inspection(pybind11::module_& module);
void bind_supervision(pybind11::module_& module);
void bind_process(pybind11::module_& module);

/// Lets the core reach GPUs through torch, which is imported only when one is asked for.
void install_accelerator();

}  // namespace oxcart::python
