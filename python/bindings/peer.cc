#include "oxcart/peer.h"

#include <fmt/format.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <utility>

#include "bindings.h"
#include "flatten.h"
#include "future.h"
#include "gil.h"
#include "handlers.h"
#include "log.h"
#include "options.h"
#include "oxcart/untyped.h"
#include "stats.h"
#include "unflatten.h"
#include "values.h"

namespace oxcart::python {
namespace {

// Closing waits for workers, which may be waiting for the GIL. At exit, one may never get it.
struct CloseWithoutGil {
  void operator()(Peer* peer) const {
    Untyped::leave_handlers_behind(*peer);
    without_gil([peer] { delete peer; });
  }
};
using OwnedPeer = std::unique_ptr<Peer, CloseWithoutGil>;

OwnedPeer make_peer(std::string name, py::handle timeout, bool shared_memory, std::string token,
                    bool insecure, bool allow_pickle, py::handle limits, py::handle log_book) {
  PeerOptions options;
  options.name = std::move(name);
  options.shared_memory = shared_memory;
  options.token = std::move(token);
  options.log = make_log_sink(log_book);
  options.insecure = insecure;
  options.timeout = read_seconds(timeout).value();
  options.allow_pickle = allow_pickle;
  read_limits(limits, options);
  return OwnedPeer(new Peer(std::move(options)));
}

void define(const py::object& self, const py::list& definitions, std::size_t workers) {
  auto& peer = self.cast<Peer&>();
  std::vector<Definition> converted;
  for (const py::handle definition : definitions) {
    FunctionOptions options = read_function_options(definition);
    FlattenRules rules = rules_of(peer);
    rules.allow_failures = options.batch.has_value();
    const auto make = options.runs_on ? make_deferred_handler : make_direct_handler;
    converted.push_back({definition.attr("name").cast<std::string>(),
                         make(definition.attr("function"), self, rules), std::move(options)});
  }
  without_gil([&] { Untyped::define(peer, std::move(converted), workers); });
}

void collect(Peer& peer, std::string name, std::shared_ptr<Batcher> batcher, py::handle mode) {
  const JoinMode join = read_mode(mode);
  without_gil([&] { peer.collect(std::move(name), std::move(batcher), join); });
}

// `lost` says why the only other peer is gone for good.
void close(Peer& peer, py::handle drain, const std::optional<std::string>& lost) {
  const rpc::Duration wait = read_seconds(drain).value();
  std::optional<rpc::Error> reason;
  if (lost) reason.emplace(rpc::ErrorKind::kPeerLost, *lost);
  without_gil([&] { Untyped::close(peer, wait, check_signals, reason); });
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
  RemoteFunction(py::object peer, py::handle to, py::handle function, py::handle timeout,
                 std::int32_t priority)
      : peer_(peer.cast<Peer&>()),
        target_{std::move(peer), as_name(to, "peer"), as_name(function, "function")},
        to_(view(target_.to)),
        function_(view(target_.function)),
        options_{read_seconds(timeout), priority} {}

  py::object call(const py::args& args, const py::kwargs& kwargs) const {
    const Flattened arguments = flatten_arguments(args, kwargs, rules_of(peer_));
    const Tree result = without_gil([&] {
      return Untyped::call(peer_, to_, function_, arguments.tree, options_, check_signals);
    });
    try {
      return unflatten(result);
    } catch (const EncodeError& error) {
      throw rpc::Error(rpc::ErrorKind::kEncode, error.what(), true);
    }
  }

  py::object submit(const py::args& args, const py::kwargs& kwargs) const {
    const Flattened arguments = flatten_arguments(args, kwargs, rules_of(peer_));
    return wrap_future(without_gil([&] {
                         return Untyped::submit(peer_, to_, function_, arguments.tree, options_,
                                                check_signals);
                       }),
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

// The parameters have no names, so that every keyword goes to the function.
template <auto Method>
py::object by_name(py::object self, py::handle to, py::handle function, const py::args& args,
                   const py::kwargs& kwargs) {
  return (RemoteFunction(std::move(self), to, function, Py_None, 0).*Method)(args, kwargs);
}

}  // namespace

void bind_peer(py::module_& module) {
  const py::call_guard<NoGil> released;
  py::class_<Peer, OwnedPeer>(module, "Peer")
      .def(py::init(&make_peer))
      .def_property_readonly("name", &Peer::name, "What other peers call this one.")
      .def("call", &by_name<&RemoteFunction::call>,
           "call(to, name, /, *args, **kwargs): runs a function of the peer `to`, and returns its "
           "result.")
      .def("submit", &by_name<&RemoteFunction::submit>,
           "submit(to, name, /, *args, **kwargs): starts a call, and returns its Future. It waits "
           "only for flow control.")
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
      .def("_define", &define)
      .def("_undefine", &Peer::undefine, released)
      .def("_collect", &collect)
      .def("_close", &close);

  py::class_<RemoteFunction>(module, "RemoteFunction", "A function of another peer.")
      .def(py::init<py::object, py::handle, py::handle, py::handle, std::int32_t>())
      .def("__call__", &RemoteFunction::call)
      .def("submit", &RemoteFunction::submit, "Starts a call, and returns its Future.")
      .def("__repr__", &RemoteFunction::repr);
}

}  // namespace oxcart::python
