#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/arguments.h"
#include "oxcart/future.h"

namespace oxcart {

class OpenSession;

/// A caller's hold on the state that a function keeps for it. Its calls and resets take effect in
/// the order sent. Once the state is gone or unknown, they throw `kSessionLost`. Copies refer to
/// the same session, any thread may use them, and it closes when the last one goes.
class Session {
 public:
  Session(std::shared_ptr<OpenSession> session, std::shared_ptr<Dispatcher> dispatcher)
      : session_(std::move(session)), dispatcher_(std::move(dispatcher)) {}

  template <typename T = Tree, typename... Arguments>
  T call(const Arguments&... arguments) const {
    return detail::result_as<T>(call_tree(detail::arguments_of(arguments...), nullptr));
  }
  template <typename T = Tree, typename... Arguments>
  Future<T> submit(const Arguments&... arguments) const {
    return {submit_tree(detail::arguments_of(arguments...), nullptr), dispatcher_};
  }

  /// Puts the initial state back in the rows that `mask` marks, or in all. It waits for the server
  /// to accept that, but not for earlier calls.
  void reset(const std::vector<bool>& mask = {}) const { reset_rows(mask, nullptr); }
  /// The calls that were sent still run. It does not wait.
  void close() const;

  /// The name of the peer that it is open on.
  const std::string& peer() const;
  std::int64_t rows() const;

 private:
  friend struct Untyped;

  Tree call_tree(const Tree& arguments, Interrupt interrupt) const;
  TreeFuture submit_tree(const Tree& arguments, Interrupt interrupt) const;
  void reset_rows(const std::vector<bool>& mask, Interrupt interrupt) const;

  std::shared_ptr<OpenSession> session_;
  std::shared_ptr<Dispatcher> dispatcher_;
};

}  // namespace oxcart
