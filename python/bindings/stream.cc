#include <fmt/format.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "bindings.h"
#include "future.h"
#include "gil.h"
#include "mailbox.h"

namespace oxcart::python {
namespace {

// What `Stream<T>` is to C++.
struct PythonStream {
  py::object to_item(const Tree& item) const {
    return unflatten_result(instance_of<Peer>(target.peer), item);
  }

  // Null after the last item.
  py::object next() const {
    // A consumer in C, such as `list`, never looks for Ctrl-C, and each wait may be too short to.
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    std::optional<Tree> item;
    while (!stream.try_next(item)) without_gil([this] { stream.wait(check_signals); });
    return item ? to_item(*item) : py::object();
  }

  // None if it would have to wait. Otherwise a tuple of the item, which is empty after the last.
  py::object try_next() const {
    std::optional<Tree> item;
    if (!stream.try_next(item)) return py::none();
    return item ? py::tuple(py::make_tuple(to_item(*item))) : py::tuple();
  }

  void close() const {
    without_gil([this] { stream.close(); });
  }

  Target target;
  TreeStream stream;  // It goes first, while its peer is open.
};

py::object next_item(py::handle self, const CallArguments& /*none*/) {
  return instance_of<PythonStream>(self).next();
}

py::object try_next_item(py::handle self, const CallArguments& /*none*/) {
  return instance_of<PythonStream>(self).try_next();
}

py::object await_item(py::handle self, const CallArguments& /*none*/) {
  static const py::handle name = checked(PyUnicode_InternFromString("_await_item")).release();
  return call_fast(instance_of<PythonStream>(self).target.peer.attr(name), self);
}

py::object as_coroutine(py::handle result) {
  return call(py::module_::import("asyncio").attr("sleep"), 0, result);
}

py::object close_in_coroutine(const PythonStream& self) {
  self.close();
  return as_coroutine(py::none());
}

// These run for each item, so they go without pybind11's dispatch.
void set_up_iterator(PyHeapTypeObject* type) {
  type->as_async.am_aiter = PyObject_SelfIter;
  type->as_async.am_anext = [](PyObject* self) {
    return call_fast_method<await_item>(self, nullptr, 0, nullptr);
  };
  type->ht_type.tp_iter = PyObject_SelfIter;
  type->ht_type.tp_iternext = [](PyObject* self) {
    return call_fast_method<next_item>(self, nullptr, 0, nullptr);
  };
}

}  // namespace

py::object wrap_stream(TreeStream stream, Target target) {
  return py::cast(PythonStream{std::move(target), std::move(stream)});
}

void bind_stream(py::module_& module) {
  py::class_<PythonStream> stream(
      module, "Stream", py::custom_type_setup(set_up_iterator),
      "The items of a streaming call, once each and in order, for `for` or `async for`.");
  def_fast<try_next_item>(stream, "_try_next", "_try_next($self, /)\n--\n\n");
  stream
      .def("close", &PythonStream::close,
           "Cancels the call. Leaving a `with` block or dropping the stream does so too.")
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](const PythonStream& self, const py::args&) { self.close(); })
      .def("aclose", &close_in_coroutine, "Like `close`, for `contextlib.aclosing`.")
      .def("__aenter__", &as_coroutine)
      .def("__aexit__",
           [](const PythonStream& self, const py::args&) { return close_in_coroutine(self); })
      .def("__repr__",
           [](const PythonStream& self) {
             return fmt::format("<oxcart.Stream of '{}' on '{}'>",
                                std::string(self.target.function), std::string(self.target.to));
           })
      .def(
          "_stop_waiting", [](const PythonStream& self) { self.stream.stop_waiting(); },
          py::call_guard<NoGil>())
      .def("_notify", [](const PythonStream& self, std::shared_ptr<Mailbox> mailbox,
                         std::uint64_t ticket) {
        const NoGil released;
        self.stream.on_ready([mailbox = std::move(mailbox), ticket] { mailbox->post(ticket); });
      });
}

}  // namespace oxcart::python
