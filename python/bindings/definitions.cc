#include "definitions.h"

#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "errors.h"
#include "gil.h"
#include "handlers.h"
#include "modes.h"
#include "options.h"
#include "python_peer.h"
#include "values.h"

namespace oxcart::python {
namespace {

std::function<Tree(const Pickled&)> make_mapping_opener(FlattenRules rules) {
  return [rules](const Pickled& mapping) {
    attach_worker();
    const Gil gil;
    try {
      return flatten_to_keep(from_value(mapping), rules);
    } catch (const py::error_already_set&) {
      throw EncodeError("cannot unpickle the " + mapping.type_name + ": " + current_message());
    }
  };
}

OnClose read_on_close(py::handle definition) {
  py::object function = definition.attr("on_close");
  if (function.is_none()) return nullptr;
  return [held = share(std::pair(std::move(function), py::object(definition.attr("stream"))))](
             const std::vector<std::int64_t>& slots, EndReason reason) {
    attach_worker();
    const Gil gil;
    try {
      if (const TorchApi* const torch = imported_torch()) reset_modes(*torch, held->second);
      call(held->first, slots, kEndReasons.at(static_cast<std::size_t>(reason)));
    } catch (const py::error_already_set& error) {
      throw to_error(exception_of(error));
    }
  };
}

InitialState read_initial(const py::object& initial, FlattenRules rules) {
  if (PyCallable_Check(initial.ptr()) != 0) {
    return [make = share(initial)] {
      const Gil gil;
      return Tree{{}, {to_opaque(call(*make))}};
    };
  }
  rules.allow_pickle = false;
  try {
    return flatten_to_keep(initial, rules);
  } catch (const EncodeError& error) {
    throw py::type_error(
        std::string(
            "the initial state must be a tree of arrays, or a function that makes any object; ") +
        error.what());
  }
}

State read_state(py::handle definition, const FlattenRules& rules) {
  const py::object state = definition.attr("state");
  return {.initial = read_initial(state.attr("initial"), rules),
          .dim = state.attr("dim").cast<std::int64_t>(),
          .max_sessions = state.attr("max_sessions").cast<std::size_t>(),
          .idle = read_seconds(state.attr("idle")),
          .on_close = read_on_close(definition)};
}

Definition read_definition(const py::object& self, py::handle definition) {
  const auto& peer = self.cast<const Peer&>();
  FunctionOptions options = read_function_options(definition);
  FlattenRules rules = rules_of(peer);
  rules.is_batched = options.batch.has_value();
  if (rules.is_batched && rules.allow_pickle) options.open_mapping = make_mapping_opener(rules);
  if (!definition.attr("state").is_none()) options.state = read_state(definition, rules);
  rules.allow_failures = rules.is_batched;
  rules.allow_gifts = !rules.is_batched;

  const auto handler_of = [&](const py::object& function, StatePart state) {
    rules.state = state;
    Served served{function, self,           definition.attr("stream"), definition.attr("iterate"),
                  rules,    arrays_of(peer)};
    if (!options.runs_on) return make_direct_handler(std::move(served));
    return make_deferred_handler(std::move(served),
                                 definition.attr("queue").cast<std::shared_ptr<RunQueue>>());
  };
  StatePart state = StatePart::kNone;
  if (const py::object step = definition.attr("step"); !step.is_none()) {
    options.steps = {handler_of(step, StatePart::kFirst), read_on_close(definition)};
    state = StatePart::kWhole;
  } else if (options.state) {
    state = !options.state->initial.make ? StatePart::kFirst
            : rules.is_batched           ? StatePart::kFirstObjects
                                         : StatePart::kFirstObject;
  }
  return {definition.attr("name").cast<std::string>(),
          handler_of(definition.attr("function"), state), std::move(options)};
}

}  // namespace

std::vector<Definition> read_definitions(const py::object& peer, const py::list& definitions) {
  std::vector<Definition> converted;
  for (const py::handle definition : definitions)
    converted.push_back(read_definition(peer, definition));
  return converted;
}

}  // namespace oxcart::python
