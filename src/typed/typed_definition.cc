#include "typed/typed_definition.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/detail/framework.h"
#include "serving/worker_pool.h"
#include "typed/runner.h"

namespace oxcart {
namespace {

constexpr const char* kStateParameter = "(state)";  // No name of the program's can clash with it.

std::vector<Parameter> name_parameters(const std::string& function,
                                       const std::vector<detail::ParameterKind>& kinds,
                                       const std::vector<std::string>& names) {
  if (!names.empty() && names.size() != kinds.size()) {
    throw std::invalid_argument(fmt::format("'{}' takes {} arguments, but has {} names for them",
                                            function, kinds.size(), names.size()));
  }
  std::vector<Parameter> parameters;
  for (const detail::ParameterKind& kind : kinds) {
    const std::size_t position = parameters.size();
    std::string name = names.empty() ? fmt::format("arg{}", position) : names[position];
    if (name.empty() || std::ranges::count(names, name) > 1) {
      throw std::invalid_argument(fmt::format(
          "the names of the arguments of '{}' must differ, and not be empty", function));
    }
    parameters.push_back({.name = std::move(name),
                          .required = !kind.is_optional,
                          .fallback = kind.is_optional ? std::optional(Value()) : std::nullopt,
                          .is_tensor = kind.is_tensor});
  }
  return parameters;
}

// A parameter of the type `Each` or `Padded` needs no rule to say so again.
void add_rules(Batching& batch, const detail::ParameterKind& kind, const std::string& name) {
  if (kind.is_each) batch.values.by_path.try_emplace(name, ValueMode::kEach);
  if (kind.is_padded) batch.pad.try_emplace(name);
}

Handler handler_of(detail::Names names, detail::TypedHandler handler,
                   const std::shared_ptr<Dispatcher>& dispatcher) {
  return [runner = std::make_shared<const Runner>(std::move(names), std::move(handler.body),
                                                  dispatcher)](
             std::unique_ptr<Invocation> invocation, StartLock start_lock) {
    runner->start(std::move(invocation), std::move(start_lock));
  };
}

// It runs where the handler does. If the executor will not have it, it must run all the same.
OnClose dispatched(OnClose on_close, const std::shared_ptr<Dispatcher>& dispatcher) {
  if (!on_close || !dispatcher->has_executor()) return on_close;
  return [on_close = std::move(on_close), dispatcher](const std::vector<std::int64_t>& slots,
                                                      EndReason reason) {
    bool has_run = false;
    std::packaged_task<void()> task([&, pool = WorkerPool::current()] {
      has_run = true;
      const WorkerPool::WorkerScope worker(pool);
      const GradientsOff no_gradients;
      on_close(slots, reason);
    });
    std::future<void> outcome = task.get_future();
    try {
      dispatcher->run_on_executor(std::ref(task));
    } catch (const std::exception& error) {
      dispatcher->warn(fmt::format("the executor threw: {}", error.what()));
    }
    if (!has_run) task();
    outcome.get();
  };
}

}  // namespace

Definition make_definition(std::string name, detail::TypedHandler handler, DefineOptions options,
                           const std::shared_ptr<Dispatcher>& dispatcher) {
  std::vector<detail::ParameterKind> kinds = handler.parameters;
  if (options.state) {
    if (kinds.empty()) {
      throw std::invalid_argument(
          fmt::format("'{}' has a State, so it must take that first", name));
    }
    kinds.erase(kinds.begin());
    options.state->on_close = dispatched(std::move(options.state->on_close), dispatcher);
  }
  const std::vector<Parameter> parameters = name_parameters(name, kinds, options.names);
  for (std::size_t i = 0; options.batch && i < parameters.size(); ++i) {
    add_rules(*options.batch, kinds[i], parameters[i].name);
  }
  detail::Names names{name, parameters, options.batch.has_value(), options.state.has_value()};
  if (options.state) names.parameters.insert(names.parameters.begin(), {kStateParameter});
  const Yields yields = handler.yields ? Yields::kYes : Yields::kNo;
  return {std::move(name),
          handler_of(std::move(names), std::move(handler), dispatcher),
          {.batch = std::move(options.batch),
           .signature = {.parameters = parameters, .rest = {}, .takes_other_keywords = false},
           .devices = std::move(options.devices),
           .runs_on = {},
           .state = std::move(options.state),
           .yields = yields}};
}

void add_step(Definition& definition, detail::TypedHandler step, OnClose on_close,
              const std::shared_ptr<Dispatcher>& dispatcher) {
  if (step.parameters.size() != 1 || step.yields || definition.options.yields != Yields::kNo) {
    throw std::invalid_argument(fmt::format(
        "the step of '{}' must take the state alone, and neither it nor start may be a generator",
        definition.name));
  }
  definition.options.steps = {
      handler_of({definition.name, {{kStateParameter}}, true, true}, std::move(step), dispatcher),
      dispatched(std::move(on_close), dispatcher)};
}

}  // namespace oxcart
