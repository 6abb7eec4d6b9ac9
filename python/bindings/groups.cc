#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "errors.h"
#include "flatten.h"
#include "future.h"
#include "gil.h"
#include "options.h"
#include "oxcart/broker.h"
#include "oxcart/group.h"
#include "oxcart/tree/torch_bridge.h"
#include "torch_scaffold.h"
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

class PythonBackend final : public Backend {
 public:
  explicit PythonBackend(py::object reduce) : reduce_(share(std::move(reduce))) {}

  bool reduce(const at::TensorBase& flat, ReduceOp op) override {
    try {
      return in_python([&] {
        return call(*reduce_, wrap(flat), kOps.at(static_cast<std::size_t>(op))).cast<bool>();
      });
    } catch (const rpc::Error& error) {
      if (error.type_name() != "GroupChanged") throw;
      throw rpc::Error(rpc::ErrorKind::kGroupChanged, error.what());
    }
  }

 private:
  const std::shared_ptr<const py::object> reduce_;
};

std::unique_ptr<Group> make_group(const Peer& peer, const std::string& name, std::string broker,
                                  std::size_t min_size, std::string backend, py::object make) {
  GroupSetup options{std::move(broker), min_size, std::move(backend)};
  if (!make.is_none()) {
    options.make_backend =
        [make = share(std::move(make))](const std::shared_ptr<Communicator>& communicator) {
          return in_python([&] {
            py::object reduce = call(*make, communicator);
            return reduce.is_none() ? nullptr : std::make_unique<PythonBackend>(std::move(reduce));
          });
        };
  }
  return without_gil(
      [&] { return std::make_unique<Group>(Untyped::join(peer, name, std::move(options))); });
}

detail::Fold make_fold(py::object function, const FlattenRules& rules) {
  return [function = share(std::move(function)), rules](const Tree& left, const Tree& right) {
    return in_python(
        [&] { return flatten_to_keep(call(*function, unflatten(left), unflatten(right)), rules); });
  };
}

py::object all_reduce(Group& group, py::object peer, py::str name, py::handle tree, py::object op,
                      const std::string& key) {
  const FlattenRules rules = rules_of(peer.cast<const Peer&>());
  const Flattened input = flatten(tree, rules);
  const auto start = [&](auto how) {
    return wrap_future(
        without_gil([&] { return Untyped::all_reduce(group, input.tree, how, key); }),
        {std::move(peer), std::move(name), "all_reduce"});
  };
  if (!py::isinstance<py::str>(op)) return start(make_fold(std::move(op), rules));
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
