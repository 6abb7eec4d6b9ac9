#include "oxcart/detail/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "oxcart/base/mutex.h"
#include "oxcart/invocation.h"
#include "typed/names.h"

namespace oxcart::detail {
namespace {

// The arguments do not suit the handler.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace

rpc::Error error_of(const std::exception_ptr& thrown) {
  if (!thrown) return rpc::Error::remote("unknown", "the handler failed with no exception", {});
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    return rpc::Error::remote("TypeError", refusal.what(), {});
  } catch (const EncodeError& error) {  // Of the handler's own work, not of this call.
    return rpc::Error::remote("oxcart::EncodeError", error.what(), {});
  } catch (const BatchError& error) {
    return rpc::Error::remote("oxcart::BatchError", error.what(), {});
  } catch (...) {
    return current_error(true);
  }
}

class Answer {
 public:
  explicit Answer(std::unique_ptr<Invocation> invocation)
      : context_(invocation->context()), invocation_(std::move(invocation)) {}

  const Context& context() const { return context_; }

  bool is_wanted() {
    const Lock lock(mutex_);
    return invocation_ && invocation_->wanted();
  }

  /// Null for all but the first.
  std::unique_ptr<Invocation> take() {
    const Lock lock(mutex_);
    return std::move(invocation_);
  }

 private:
  const Context context_;
  Mutex mutex_;
  std::unique_ptr<Invocation> invocation_ OXCART_GUARDED_BY(mutex_);
};

void send(Answer& answer, const Tree& result) {
  if (const auto invocation = answer.take()) invocation->reply(result);
}

void send(Answer& answer, const std::exception_ptr& thrown) {
  if (const auto invocation = answer.take()) invocation->fail(error_of(thrown));
}

void send(Answer& answer, const std::exception& thrown) {
  if (const auto invocation = answer.take()) invocation->fail(remote_error(thrown));
}

void send_outcome(Answer& answer, const TreeFuture& future) {
  try {
    send(answer, future.result());
  } catch (...) {
    send(answer, std::current_exception());
  }
}

bool is_wanted(Answer& answer) { return answer.is_wanted(); }

const Context& context_of(const Answer& answer) { return answer.context(); }

TypedCall::TypedCall(std::unique_ptr<Invocation> invocation, const Names& names)
    : invocation_(std::move(invocation)), names_(names) {}

TypedCall::~TypedCall() = default;

void TypedCall::run(const std::function<void(TypedCall&)>& body) {
  try {
    arguments_ = invocation_->take_arguments();
    match_arguments();
    body(*this);
  } catch (...) {
    send(*defer(), std::current_exception());
  }
}

void TypedCall::match_arguments() {
  const std::vector<Parameter>& parameters = names_.parameters;
  const std::span<const TreeNode> nodes = arguments_.structure.nodes();
  nodes_.resize(parameters.size(), kAbsent);
  std::size_t position = 0;
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    const std::size_t parameter = parameter_for(nodes[child].key, position++);
    if (std::exchange(nodes_[parameter], child) != kAbsent) {
      refuse(fmt::format("got multiple values for argument '{}'", parameters[parameter].name));
    }
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (nodes_[i] == kAbsent && parameters[i].required) {
      refuse(fmt::format("is missing the argument '{}'", parameters[i].name));
    }
  }
}

std::size_t TypedCall::parameter_for(std::string_view key, std::size_t position) const {
  const std::vector<Parameter>& parameters = names_.parameters;
  if (!key.starts_with(static_cast<char>(Tag::kString))) {
    if (position < parameters.size()) return position;
    const std::size_t state = names_.has_state ? 1 : 0;
    refuse(fmt::format("takes {} arguments but {} were given", parameters.size() - state,
                       arguments_.structure.nodes().front().arity - state));
  }
  const std::string name = describe_key(key);
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end())
    refuse(fmt::format("got an unexpected keyword argument '{}'", name));
  return found - parameters.begin();
}

Subtree TypedCall::subtree(std::size_t parameter) const {
  Subtree argument(arguments_, names_.parameters[parameter].name, nodes_[parameter]);
  if (names_.is_batched) argument.mark_as_batch();
  return argument;
}

void TypedCall::refuse(std::string_view why) const {
  throw Refusal(fmt::format("{}() {}", names_.function, why));
}

std::pair<std::unique_ptr<Invocation>, ItemSource> TypedCall::take_stream() {
  if (!source_) return {};
  return {std::move(invocation_), std::move(source_)};
}

Context TypedCall::context() const { return invocation_->context(); }

void TypedCall::reply(const Tree& result) { invocation_->reply(result); }

void TypedCall::reply() {
  static const Tree& none = *new Tree{{}, {Value()}};  // A handler may outlast `main`.
  reply(none);
}

std::shared_ptr<Answer> TypedCall::defer() {
  if (!answer_) answer_ = std::make_shared<Answer>(std::move(invocation_));
  return answer_;
}

}  // namespace oxcart::detail
