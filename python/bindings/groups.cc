#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "bindings.h"
#include "errors.h"
#include "flatten.h"
#include "future.h"
#include "gil.h"
#include "options.h"
#include "oxcart/broker.h"
#include "oxcart/group.h"
#include "oxcart/tensor_arithmetic.h"
#include "python_peer.h"
#include "tensors.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

constexpr std::array<std::string_view, 4> kOps{"sum", "mean", "min", "max"};  // As in `ReduceOp`.

// Runs Python on a group's own thread. What it raises is thrown as an error that needs no GIL.
template <typename Work>
auto in_python(const Work& work) {
  attach_worker();
  const Gil gil;
  try {
    return work();
  } catch (const py::error_already_set& error) {
    throw to_error(exception_of(error));
  }
}

// Over `oxcart._learning.arithmetic`, which is imported when it is first needed.
class PythonArithmetic final : public TensorArithmetic {
 public:
  void assign(const Array& target, const Array& source, double factor) override {
    const Gil gil;
    call(function("assign"), view_as_tensor(target), view_as_tensor(source), factor);
  }

  void add(const Array& target, const Leaf& source, double factor) override {
    const Gil gil;
    const auto* dense = std::get_if<Array>(&source);
    call(function("add"), view_as_tensor(target),
         dense != nullptr ? view_as_tensor(*dense) : to_tensor(std::get<Composite>(source)),
         factor);
  }

  void divide(const Array& target, double divisor) override {
    const Gil gil;
    call(function("divide"), view_as_tensor(target), divisor);
  }

  bool are_finite(std::span<const Array> arrays) override {
    const Gil gil;
    py::list tensors;
    for (const Array& array : arrays) tensors.append(view_as_tensor(array));
    return call(function("are_finite"), tensors).cast<bool>();
  }

  bool are_equal(const Array& a, const Array& b) override {
    const Gil gil;
    return call(function("are_equal"), view_as_tensor(a), view_as_tensor(b)).cast<bool>();
  }

 private:
  static py::object function(const char* name) {
    return py::module_::import("oxcart._learning.arithmetic").attr(name);
  }
};

// Over an `oxcart._learning.groups._TorchBackend`.
class PythonBackend final : public Backend {
 public:
  explicit PythonBackend(const py::object& backend)
      : takes_cpu_(backend.attr("kinds").contains("cpu")),
        takes_cuda_(backend.attr("kinds").contains("cuda")),
        reduce_(share(backend)) {}

  bool reduce(const Array& flat, ReduceOp op) override {
    // To make a tensor would import torch.
    if (!(flat.device.is_cpu() ? takes_cpu_ : takes_cuda_)) return false;
    try {
      return in_python([&] {
        return call(*reduce_, to_tensor(flat), kOps.at(static_cast<std::size_t>(op))).cast<bool>();
      });
    } catch (const rpc::Error& error) {
      if (error.type_name() != "GroupChanged") throw;
      throw rpc::Error(rpc::ErrorKind::kGroupChanged, error.what());
    }
  }

 private:
  const bool takes_cpu_;
  const bool takes_cuda_;
  const std::shared_ptr<const py::object> reduce_;
};

std::unique_ptr<Group> make_group(const Peer& peer, const std::string& name, std::string broker,
                                  std::size_t min_size, std::string backend, py::object make,
                                  bool has_torch) {
  GroupSetup options{std::move(broker), min_size, std::move(backend), has_torch};
  if (!make.is_none()) {
    options.make_backend = [make = share(std::move(make))](
                               const std::shared_ptr<Communicator>& communicator) {
      return in_python([&] { return std::make_unique<PythonBackend>(call(*make, communicator)); });
    };
  }
  return without_gil([&] { return std::make_unique<Group>(Untyped::join(peer, name, options)); });
}

detail::Fold make_fold(py::object function, const FlattenRules& rules, Arrays arrays) {
  return
      [function = share(std::move(function)), rules, arrays](const Tree& left, const Tree& right) {
        return in_python([&] {
          return flatten_to_keep(call(*function, unflatten(left, arrays), unflatten(right, arrays)),
                                 rules);
        });
      };
}

py::object all_reduce(Group& group, py::object peer, py::str name, py::handle tree, py::object op,
                      const std::string& key) {
  const FlattenRules rules = rules_of(peer.cast<const Peer&>());
  const Arrays arrays = arrays_of(peer.cast<const Peer&>());
  const Flattened input = flatten(tree, rules);
  const auto start = [&](auto how) {
    return wrap_future(
        without_gil([&] { return Untyped::all_reduce(group, input.tree, how, key); }),
        {std::move(peer), std::move(name), "all_reduce"});
  };
  if (!py::isinstance<py::str>(op)) return start(make_fold(std::move(op), rules, arrays));
  return start(
      static_cast<ReduceOp>(std::ranges::find(kOps, op.cast<std::string>()) - kOps.begin()));
}

void wait_for_members(const Group& group, std::size_t size, py::handle timeout) {
  const rpc::TimePoint until = read_deadline(timeout);
  without_gil([&] { group.wait(size, {until, check_signals}); });
}

void tell_others(Communicator& communicator, const std::string& label, std::string value) {
  communicator.send(communicator.others(), label, {{}, {Bytes{std::move(value)}}});
}

py::bytes hear(Communicator& communicator, const std::string& label, py::handle timeout) {
  const rpc::TimePoint until = read_deadline(timeout);
  return without_gil([&] {
    const TreeFuture value = communicator.receive(label);
    if (!value.wait(until)) throw rpc::Error(rpc::ErrorKind::kTimeout, "no member sent " + label);
    return std::get<Bytes>(std::get<Value>(value.result().leaves.at(0))).bytes;
  });
}

}  // namespace

void bind_groups(py::module_& module) {
  TensorArithmetic::install(new PythonArithmetic);  // A reducer's thread may outlast the module.

  const py::call_guard<NoGil> released;
  py::class_<Broker>(module, "Broker")
      .def(py::init<const Peer&>())
      .def("keep_only", &Untyped::keep_only, released)
      .def("close", &Broker::close, released);

  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("size", &Communicator::size)
      .def("host", &Communicator::host, released)
      .def("is_over", &Communicator::is_over)
      .def("is_extended", &Communicator::is_extended)
      .def("defaults_to_gloo", &Communicator::defaults_to_gloo)
      .def("tell_others", &tell_others, released)
      .def("hear", &hear);

  py::class_<Group>(module, "Group")
      .def(py::init(&make_group))
      .def("members", &Group::members, released)
      .def("epoch", &Group::epoch, released)
      .def("wait", &wait_for_members)
      .def("leave", &Group::leave, released)
      .def("all_reduce", &all_reduce);
}

}  // namespace oxcart::python
