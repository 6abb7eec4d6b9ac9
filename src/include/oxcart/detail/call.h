#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/context.h"
#include "oxcart/future.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/convert.h"

namespace oxcart {

class Invocation;

namespace detail {

/// The answer that a run of a handler owes. The first one counts. Any thread may use it.
class Answer;

void send(Answer& answer, const Tree& result);
void send(Answer& answer, const std::exception_ptr& thrown);
void send(Answer& answer, const std::exception& thrown);
/// Sends the result or the error of a future that is done.
void send_outcome(Answer& answer, const TreeFuture& future);
bool is_wanted(Answer& answer);
const Context& context_of(const Answer& answer);

/// The name of a function, and those of its parameters.
struct Names;

/// Gives a generator's next item, or nothing at its end.
using ItemSource = std::function<std::optional<Tree>()>;

/// One run of a typed handler.
class TypedCall {
 public:
  TypedCall(std::unique_ptr<Invocation> invocation, const Names& names);
  TypedCall(const TypedCall&) = delete;
  TypedCall& operator=(const TypedCall&) = delete;
  ~TypedCall();

  /// Matches the arguments to the parameters, and runs `body`. Fails the call if either throws.
  void run(const std::function<void(TypedCall&)>& body);

  template <typename T>
  T argument(std::size_t parameter) const {
    if constexpr (kIsA<T, std::optional>) {
      if (nodes_[parameter] == kAbsent) return std::nullopt;
    }
    try {
      return detail::read<T>(subtree(parameter));
    } catch (const EncodeError& error) {
      refuse(std::string("argument ") + error.what());
    }
  }

  Context context() const;
  void reply(const Tree& result);
  /// With None.
  void reply();
  /// Hands the duty to answer to what is returned.
  std::shared_ptr<Answer> defer();
  /// Answers with the outcome of `future`, and holds `keep` until then.
  template <typename T>
  void reply_when_done(const Future<T>& future, std::shared_ptr<void> keep) {
    future.add_done_callback([answer = defer(), keep = std::move(keep)](const TreeFuture& done) {
      send_outcome(*answer, done);
    });
  }
  /// Answers with items, which whoever runs this call is to send.
  void stream(ItemSource source) { source_ = std::move(source); }
  /// After `run`: the invocation and its items, or nulls if it is no stream.
  std::pair<std::unique_ptr<Invocation>, ItemSource> take_stream();

 private:
  static constexpr std::size_t kAbsent = 0;

  void match_arguments();
  std::size_t parameter_for(std::string_view key, std::size_t position) const;
  Subtree subtree(std::size_t parameter) const;
  [[noreturn]] void refuse(std::string_view why) const;

  std::unique_ptr<Invocation> invocation_;  // Null once it has passed to `answer_`.
  std::shared_ptr<Answer> answer_;
  const Names& names_;
  Tree arguments_;
  ItemSource source_;
  InlinedVector<std::size_t, 8> nodes_;  // Of `arguments_`, by parameter.
};

}  // namespace detail
}  // namespace oxcart
