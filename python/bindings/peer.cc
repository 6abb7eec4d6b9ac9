#include "oxcart/peer.h"

#include <fmt/format.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <utility>

#include "bindings.h"
#include "definitions.h"
#include "fast_methods.h"
#include "flatten.h"
#include "future.h"
#include "gil.h"
#include "log.h"
#include "options.h"
#include "oxcart/untyped.h"
#include "python_peer.h"
#include "stats.h"
#include "values.h"

namespace oxcart::python {
namespace {

// Closing waits for workers, which may be waiting for the GIL. At exit, one may never get it.
struct CloseWithoutGil {
  void operator()(Peer* peer) const {
    Untyped::leave_handlers_behind(*peer);
    without_gil([peer] { delete static_cast<PythonPeer*>(peer); });
  }
};
using OwnedPeer = std::unique_ptr<Peer, CloseWithoutGil>;

OwnedPeer make_peer(std::string name, py::handle timeout, bool shared_memory, std::string token,
                    bool insecure, bool allow_pickle, bool spin, bool numpy_arrays,
                    py::handle limits, py::handle log_queue) {
  PeerOptions options;
  options.name = std::move(name);
  options.shared_memory = shared_memory;
  options.token = std::move(token);
  options.log = make_log_sink(log_queue);
  options.insecure = insecure;
  options.timeout = read_seconds(timeout).value();
  options.allow_pickle = allow_pickle;
  options.spin = spin;
  read_limits(limits, options);
  return OwnedPeer(
      new PythonPeer(std::move(options), numpy_arrays ? Arrays::kNumpy : Arrays::kTensors));
}

void define(const py::object& self, const py::list& definitions, std::size_t workers,
            std::optional<std::size_t> max_queued) {
  auto& peer = self.cast<Peer&>();
  std::vector<Definition> converted = read_definitions(self, definitions);
  without_gil([&] { Untyped::define(peer, std::move(converted), workers, max_queued); });
}

// With `borrows_thread`, it returns the function that serves them.
py::object define_methods(const py::object& self, const py::list& methods, bool borrows_thread,
                          std::optional<std::size_t> max_queued) {
  auto& peer = self.cast<Peer&>();
  std::vector<Definition> converted = read_definitions(self, methods);
  auto work = without_gil(
      [&] { return Untyped::expose(peer, std::move(converted), borrows_thread, max_queued); });
  if (!work) return py::none();
  return py::cpp_function([work = std::move(work)] { work(check_signals); },
                          py::call_guard<NoGil>());
}

void collect(Peer& peer, std::string name, std::shared_ptr<Batcher> batcher, py::handle mode) {
  const JoinMode join = read_mode(mode);
  without_gil([&] { peer.collect(std::move(name), std::move(batcher), join); });
}

// A peer in C++ may have any bytes in its name.
py::str to_name(const std::string& name) {
  return py::bytes(name).attr("decode")("utf-8", "backslashreplace");
}

py::list members(const Peer& peer, const std::string& glob, std::size_t at_least,
                 py::handle timeout) {
  const rpc::Duration wait = read_seconds(timeout).value_or(Untyped::options(peer).timeout);
  py::list names;
  for (const std::string& name : without_gil(
           [&] { return Untyped::node(peer).members(glob, at_least, wait, check_signals); })) {
    names.append(to_name(name));
  }
  return names;
}

void close(Peer& peer, py::handle drain) {
  const rpc::Duration wait = read_seconds(drain).value();
  without_gil([&] { Untyped::close(peer, wait, check_signals); });
}

py::str as_name(py::handle name, std::string_view of) {
  if (PyUnicode_Check(name.ptr())) return py::reinterpret_borrow<py::str>(name);
  throw py::type_error(
      fmt::format("the name of a {} must be a str, not {}", of, type_name_of(name)));
}

std::string_view view(const py::str& text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw py::error_already_set();
  return {data, static_cast<std::size_t>(size)};
}

class RemoteFunction {
 public:
  /// `owner` is the Python object of `peer`.
  RemoteFunction(Peer& peer, py::handle owner, py::handle to, py::handle function,
                 CallOptions options)
      : peer_(peer),
        target_{py::reinterpret_borrow<py::object>(owner), as_name(to, "peer"),
                as_name(function, "function")},
        to_(view(target_.to)),
        function_(view(target_.function)),
        options_(options) {}

  py::object call(const CallArguments& given) const {
    const Flattened arguments = flatten_call(peer_, given);
    const Tree result = without_gil([&] {
      return Untyped::call(peer_, to_, function_, arguments.tree, options_, check_signals);
    });
    return unflatten_result(peer_, result);
  }

  py::object submit(const CallArguments& given) const {
    const Flattened arguments = flatten_call(peer_, given);
    return wrap_future(without_gil([&] {
                         return Untyped::submit(peer_, to_, function_, arguments.tree, options_,
                                                check_signals);
                       }),
                       target_);
  }

  py::object all(const CallArguments& given) const {
    const Flattened arguments = flatten_call(peer_, given);
    py::dict futures;
    for (auto& [name, future] : without_gil([&] {
           return Untyped::submit_to_all(peer_, to_, function_, arguments.tree, options_,
                                         check_signals);
         })) {
      const py::str member = to_name(name);
      futures[member] = wrap_future(std::move(future), {target_.peer, member, target_.function});
    }
    return futures;
  }

  py::object stream(const CallArguments& given) const {
    const Flattened arguments = flatten_call(peer_, given);
    return wrap_stream(without_gil([&] {
                         return Untyped::stream(peer_, to_, function_, arguments.tree, options_,
                                                check_signals);
                       }),
                       target_);
  }

  py::object open(py::handle rows) const {
    const auto count = python::call(package().check_integer, "rows", rows, 1).cast<std::int64_t>();
    return wrap_session(
        without_gil(
            [&] { return Untyped::open(peer_, to_, function_, count, options_, check_signals); }),
        target_);
  }

  std::string repr() const { return fmt::format("<remote function '{}' on '{}'>", function_, to_); }

 private:
  Peer& peer_;
  Target target_;
  std::string_view to_;  // Into `target_`, like the next.
  std::string_view function_;
  CallOptions options_;
};

RemoteFunction make_function(py::handle peer, py::handle to, py::handle function,
                             py::handle timeout, std::int32_t priority, std::uint32_t retries) {
  return {peer.cast<Peer&>(), peer, to, function, {read_seconds(timeout), priority, retries}};
}

template <auto Method>
py::object of_function(py::handle self, const CallArguments& arguments) {
  return (instance_of<RemoteFunction>(self).*Method)(arguments);
}

template <auto Method>
py::object by_name(py::handle self, const CallArguments& arguments) {
  const auto& [positional, names, named] = arguments;
  if (positional.size() < 2) {
    throw py::type_error("a call starts with the names of a peer and a function, by position");
  }
  const RemoteFunction function(instance_of<Peer>(self), self, positional[0], positional[1], {});
  return (function.*Method)({positional.subspan(2), names, named});
}

}  // namespace

void bind_peer(py::module_& module) {
  const py::call_guard<NoGil> released;
  py::class_<Peer, OwnedPeer> peer(module, "Peer");
  def_fast<by_name<&RemoteFunction::call>>(
      peer, "call",
      "call($self, to, name, /, *args, **kwargs)\n--\n\n"
      "Runs a function of the peer `to`, and returns its result.");
  def_fast<by_name<&RemoteFunction::submit>>(
      peer, "submit",
      "submit($self, to, name, /, *args, **kwargs)\n--\n\n"
      "Starts a call, and returns its Future. It waits only for flow control.");
  def_fast<by_name<&RemoteFunction::stream>>(
      peer, "stream",
      "stream($self, to, name, /, *args, **kwargs)\n--\n\n"
      "Starts a call of a streaming function, and returns its Stream.");
  peer.def(py::init(&make_peer))
      .def_property_readonly("name", &Peer::name, "What other peers call this one.")
      .def(
          "stats",
          [](const Peer& peer) {
            return to_dict(peer.name(), without_gil([&] { return peer.stats(); }));
          },
          "Counts of traffic by link, and of calls, batches and times by function.")
      .def("_has_token", [](const Peer& peer) { return !Untyped::options(peer).token->empty(); })
      .def("_timeout",
           [](const Peer& peer) { return rpc::in_seconds(Untyped::options(peer).timeout); })
      .def("_listen", &Peer::listen, released)
      .def("_connect", &Peer::connect, released)
      .def("_members", &members)
      .def("_define", &define)
      .def("_define_methods", &define_methods)
      .def("_is_own_thread", &Untyped::is_own_thread)
      .def("_undefine", &Peer::undefine, released)
      .def("_collect", &collect)
      .def("_close", &close);

  py::class_<RemoteFunction> function(module, "RemoteFunction", "A function of another peer.");
  function.def(py::init(&make_function))
      .def("__repr__", &RemoteFunction::repr)
      .def("open", &RemoteFunction::open, py::arg("rows") = 1,
           "Opens a Session of a function that has a State. For several rows, its mode must be "
           "'cat'.");
  def_fast<of_function<&RemoteFunction::call>>(function, "__call__",
                                               "__call__($self, /, *args, **kwargs)\n--\n\n");
  def_fast<of_function<&RemoteFunction::submit>>(
      function, "submit",
      "submit($self, /, *args, **kwargs)\n--\n\nStarts a call, and returns its Future.");
  def_fast<of_function<&RemoteFunction::all>>(
      function, "all",
      "all($self, /, *args, **kwargs)\n--\n\nStarts the call on every live match, and returns "
      "their Futures by name. With no match, it waits for one.");
  def_fast<of_function<&RemoteFunction::stream>>(
      function, "stream",
      "stream($self, /, *args, **kwargs)\n--\n\nStarts a call of a streaming function, and returns "
      "its Stream.");
}

}  // namespace oxcart::python
