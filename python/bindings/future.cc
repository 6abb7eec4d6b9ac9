#include "future.h"

#include <fmt/format.h>

#include <memory>
#include <string>
#include <utility>

#include "bindings.h"
#include "errors.h"
#include "gil.h"
#include "mailbox.h"
#include "options.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

class PythonFuture {
 public:
  PythonFuture(TreeFuture future, Target target)
      : target_(std::move(target)), future_(std::move(future)) {}

  const py::object& peer() const { return target_.peer; }
  bool done() const { return future_.done(); }
  bool cancel() const { return future_.cancel(); }
  bool cancelled() const { return future_.cancelled(); }

  py::object result(py::handle timeout) {
    wait(timeout);
    return decoded();
  }

  // Made anew each time: one that was kept would hold its traceback, and through it this future.
  py::object exception(py::handle timeout) {
    wait(timeout);
    try {
      decoded();
      return py::none();
    } catch (const rpc::Error& error) {
      return to_exception(error);
    }
  }

  void notify(std::shared_ptr<Mailbox> mailbox, std::uint64_t ticket) const {
    future_.on_done([mailbox = std::move(mailbox), ticket] { mailbox->post(ticket); });
  }

  std::string repr() const {
    return fmt::format("<oxcart.Future of {}, {}>", call_name(), done() ? "done" : "pending");
  }

 private:
  std::string call_name() const {
    return fmt::format("'{}' on '{}'", std::string(target_.function), std::string(target_.to));
  }

  void wait(py::handle timeout) const {
    const rpc::TimePoint until = read_deadline(timeout);
    if (done() || without_gil([&] { return future_.wait(until, check_signals); })) return;
    throw rpc::Error(rpc::ErrorKind::kTimeout,
                     fmt::format("no result of {} came within {} s; the call goes on", call_name(),
                                 std::string(py::str(timeout))),
                     true);
  }

  const py::object& decoded() {
    if (result_) return result_;
    try {
      py::object result = unflatten(future_.result());
      if (!result_) result_ = std::move(result);  // Another thread may have got there first.
      return result_;
    } catch (const EncodeError& error) {
      throw rpc::Error(rpc::ErrorKind::kEncode, error.what(), true);
    }
  }

  Target target_;
  TreeFuture future_;
  py::object result_;
};

}  // namespace

py::object wrap_future(TreeFuture future, Target target) {
  return py::cast(std::make_unique<PythonFuture>(std::move(future), std::move(target)));
}

void bind_future(py::module_& module) {
  const py::arg_v timeout = py::arg("timeout") = py::none();
  py::class_<PythonFuture> future(
      module, "Future", "A call in flight. It ends by its deadline, in one result or one error.");
  future.attr("__module__") = "oxcart";
  future
      .def("result", &PythonFuture::result, timeout,
           "Waits for the result, or raises the call's error. After `timeout` seconds it raises "
           "Timeout, and the call goes on.")
      .def("exception", &PythonFuture::exception, timeout,
           "Waits like `result`, and returns the call's error or None.")
      .def("done", &PythonFuture::done, "Whether the call has ended.")
      .def("cancel", &PythonFuture::cancel, py::call_guard<NoGil>(),
           "Ends the call with Cancelled. Returns False if it had ended already.")
      .def("cancelled", &PythonFuture::cancelled, "Whether the call has ended with Cancelled.")
      .def(
          "add_done_callback",
          [](py::handle self, py::handle callback) {
            call(self.cast<PythonFuture&>().peer().attr("_add_done_callback"), self, callback);
          },
          py::arg("fn"),
          "Runs `fn(future)` on the peer's callback thread once the call ends, or here and now if "
          "it has ended.")
      .def("__await__",
           [](py::handle self) {
             return call(self.cast<PythonFuture&>().peer().attr("_await_result"), self);
           })
      .def("__repr__", &PythonFuture::repr)
      .def("_notify", &PythonFuture::notify, py::call_guard<NoGil>());
}

}  // namespace oxcart::python
