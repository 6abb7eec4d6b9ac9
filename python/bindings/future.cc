#include "future.h"

#include <fmt/format.h>
#include <structmember.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "bindings.h"
#include "errors.h"
#include "fast_methods.h"
#include "gil.h"
#include "mailbox.h"
#include "options.h"
#include "oxcart/base/weak_callback.h"
#include "python_peer.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

// What `Future<T>` is to C++: it adds Python's values and the GIL to a `TreeFuture`.
class PythonFuture : public TreeFuture {
 public:
  PythonFuture(TreeFuture future, Target target)
      : TreeFuture(std::move(future)), target_(std::move(target)) {}

  const py::object& peer() const { return target_.peer; }
  const py::str& to() const { return target_.to; }

  py::object result(py::handle timeout) {
    wait_for(timeout);
    return decoded();
  }

  // It is made anew each time: one that was kept would hold its traceback, and through it this
  // future.
  py::object exception(py::handle timeout) {
    wait_for(timeout);
    try {
      decoded();
      return py::none();
    } catch (const rpc::Error& error) {
      return to_exception(error);
    }
  }

  void notify(const std::shared_ptr<Mailbox>& mailbox, std::uint64_t ticket) const {
    const NoGil released;
    on_done(WeakCallback{mailbox, [box = mailbox.get(), ticket] { box->post(ticket); }});
  }

  bool ends_within(py::handle timeout) const {
    const rpc::TimePoint until = read_deadline(timeout);
    return done() || without_gil([&] { return wait(until, check_signals); });
  }

  std::string repr() const {
    return fmt::format("<oxcart.Future of {}, {}>", call_name(), done() ? "done" : "pending");
  }

 private:
  std::string call_name() const {
    return fmt::format("'{}' on '{}'", std::string(target_.function), std::string(target_.to));
  }

  void wait_for(py::handle timeout) const {
    if (ends_within(timeout)) return;
    throw rpc::Error(rpc::ErrorKind::kTimeout,
                     fmt::format("no result of {} came within {} s; the call goes on", call_name(),
                                 std::string(py::str(timeout))),
                     true);
  }

  const py::object& decoded() {
    if (result_) return result_;
    try {
      py::object result = unflatten(TreeFuture::result(), arrays_of(instance_of<Peer>(peer())));
      if (!result_) result_ = std::move(result);  // Another thread may have got there first.
      return result_;
    } catch (const EncodeError& error) {
      throw rpc::Error(rpc::ErrorKind::kEncode, error.what(), true);
    }
  }

  Target target_;
  py::object result_;
};

// One is made for each call, so it is a plain CPython object, which pybind11 does not register.
struct FutureObject {
  PyObject head;
  PyObject* weak_references;
  PythonFuture future;
};

PyTypeObject* future_type = nullptr;

PythonFuture& future_of(py::handle self) {
  if (!Py_IS_TYPE(self.ptr(), future_type)) throw py::type_error("expected an oxcart.Future");
  return reinterpret_cast<FutureObject*>(self.ptr())->future;
}

void deallocate(PyObject* self) {
  auto* const object = reinterpret_cast<FutureObject*>(self);
  if (object->weak_references != nullptr) PyObject_ClearWeakRefs(self);
  std::destroy_at(&object->future);
  PyObject_Free(self);
  Py_DECREF(future_type);
}

py::object make_type() {
  static std::array<PyMemberDef, 2> members{
      {{"__weaklistoffset__", T_PYSSIZET, sizeof(PyObject), READONLY, nullptr}}};
  const char* const doc = "A call in flight. It ends by its deadline, in one result or one error.";
  std::array<PyType_Slot, 4> slots{{{Py_tp_dealloc, reinterpret_cast<void*>(&deallocate)},
                                    {Py_tp_members, members.data()},
                                    {Py_tp_doc, const_cast<char*>(doc)}}};
  PyType_Spec spec{"oxcart.Future", sizeof(FutureObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  return checked(PyType_FromSpec(&spec));
}

py::object result(py::handle self, const CallArguments& arguments) {
  const py::handle timeout = arguments.only("result", "timeout", true);
  return future_of(self).result(timeout ? timeout : Py_None);
}

}  // namespace

Flattened flatten_call(const Peer& peer, const CallArguments& arguments) {
  FlattenRules rules = rules_of(peer);
  rules.allow_gifts = true;
  return flatten_arguments(arguments, rules);
}

py::object unflatten_result(const Peer& peer, const Tree& result) {
  try {
    return unflatten(result, arrays_of(peer));
  } catch (const EncodeError& error) {
    throw rpc::Error(rpc::ErrorKind::kEncode, error.what(), true);
  }
}

py::object wrap_future(TreeFuture future, Target target) {
  auto* const object = PyObject_New(FutureObject, future_type);
  if (object == nullptr) throw py::error_already_set();
  object->weak_references = nullptr;
  std::construct_at(&object->future, std::move(future), std::move(target));
  return checked(&object->head);
}

void bind_future(py::module_& module) {
  const py::handle type = make_type().release();
  future_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  module.attr("Future") = type;
  const auto def = [type](const char* name, auto method, const auto&... extras) {
    type.attr(name) = py::cpp_function(method, py::name(name), py::is_method(type), extras...);
  };

  def_fast<result>(type, "result",
                   "result($self, /, timeout=None)\n--\n\n"
                   "Waits for the result, or raises the call's error. After `timeout` seconds it "
                   "raises Timeout, and the call goes on.");
  def(
      "exception",
      [](py::handle self, py::handle timeout) { return future_of(self).exception(timeout); },
      py::arg("timeout") = py::none(),
      "Waits like `result`, and returns the call's error or None.");
  def(
      "done", [](py::handle self) { return future_of(self).done(); },
      "Whether the call has ended.");
  def(
      "cancel",
      [](py::handle self) {
        return without_gil([&future = future_of(self)] { return future.cancel(); });
      },
      "Ends the call with Cancelled. Returns False if it had ended already.");
  def(
      "cancelled", [](py::handle self) { return future_of(self).cancelled(); },
      "Whether the call has ended with Cancelled.");
  def(
      "add_done_callback",
      [](py::handle self, py::handle callback) {
        const PythonFuture& future = future_of(self);
        call(future.peer().attr("_add_done_callback"), self, future.to(), callback);
      },
      py::arg("fn"),
      "Runs `fn(future)` on the peer's callback thread once the call ends, or here and now if it "
      "has ended.");
  def("__await__",
      [](py::handle self) { return call(future_of(self).peer().attr("_await_result"), self); });
  def("__repr__", [](py::handle self) { return future_of(self).repr(); });
  def("_notify", [](py::handle self, const std::shared_ptr<Mailbox>& mailbox,
                    std::uint64_t ticket) { future_of(self).notify(mailbox, ticket); });
  def("_has_call_error", [](py::handle self) { return future_of(self).call_error() != nullptr; });
  def("_ends_within",
      [](py::handle self, py::handle timeout) { return future_of(self).ends_within(timeout); });
}

}  // namespace oxcart::python
