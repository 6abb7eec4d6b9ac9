#include "typed/typed_definition.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/detail/framework.h"
#include "serving/worker_pool.h"
#include "typed/names.h"

namespace oxcart {
namespace {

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

class Runner {
 public:
  Runner(detail::Names names, std::function<void(detail::TypedCall&)> body,
         std::shared_ptr<Dispatcher> dispatcher)
      : names_(std::move(names)), body_(std::move(body)), dispatcher_(std::move(dispatcher)) {}

  // The worker waits for the executor, so that `workers` still bounds the runs, and a batch fills
  // while the last one runs.
  void operator()(std::unique_ptr<Invocation> invocation, StartLock start_lock) const {
    if (const std::string warning = invocation->take_warning(); !warning.empty()) {
      dispatcher_->warn(warning);
    }
    if (start_lock) start_lock.unlock();
    if (!dispatcher_->has_executor()) return run(std::move(invocation));

    std::string why = "the peer was closed first, or its executor dropped the task";
    const auto task = [&, pool = WorkerPool::current()] {
      const WorkerPool::WorkerScope worker(pool);
      run_late(std::move(invocation));
    };
    try {
      if (dispatcher_->run_on_executor(task)) return;
    } catch (...) {
      why = fmt::format("its executor threw: {}", current_error(false).what());
    }
    invocation->fail(
        {ErrorKind::kOther, fmt::format("'{}' did not run: {}", names_.function, why)});
  }

 private:
  void run_late(std::unique_ptr<Invocation> invocation) const {
    if (!invocation->wanted()) {
      return invocation->fail({ErrorKind::kTimeout, "the call timed out before it could start"});
    }
    const GradientsOff no_gradients;
    run(std::move(invocation));
  }

  void run(std::unique_ptr<Invocation> invocation) const {
    const Coroutines::Scope scope(&dispatcher_->coroutines());
    detail::TypedCall(std::move(invocation), names_).run(body_);
  }

  detail::Names names_;
  std::function<void(detail::TypedCall&)> body_;
  std::shared_ptr<Dispatcher> dispatcher_;
};

}  // namespace

Definition make_definition(std::string name, detail::TypedHandler handler, DefineOptions options,
                           std::shared_ptr<Dispatcher> dispatcher) {
  const std::vector<Parameter> parameters =
      name_parameters(name, handler.parameters, options.names);
  for (std::size_t i = 0; options.batch && i < parameters.size(); ++i) {
    add_rules(*options.batch, handler.parameters[i], parameters[i].name);
  }
  Runner runner({name, parameters, options.batch.has_value()}, std::move(handler.body),
                std::move(dispatcher));
  return {std::move(name),
          std::move(runner),
          {.batch = std::move(options.batch),
           .signature = {.parameters = parameters, .rest = {}, .takes_other_keywords = false},
           .devices = std::move(options.devices),
           .runs_on = {}}};
}

}  // namespace oxcart
