#pragma once

#include <cstdint>
#include <exception>
#include <variant>

#include "oxcart/base/fd.h"
#include "oxcart/base/future_state.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// The state behind a `TreeFuture` that is no single call. Any thread may use it.
class Promise : public FutureState {
 public:
  using Outcome = std::variant<Tree, rpc::Error>;

  /// The first outcome counts. If `thrown` is given, the future throws that in its place.
  void settle(Outcome outcome, std::exception_ptr thrown = nullptr);
  bool wait(TimePoint until, Interrupt interrupt) override;

  // These two need `done()`.
  const Outcome& outcome() const { return outcome_; }
  /// Throws the error, if it has ended with one.
  const Tree& result() const;

 private:
  const std::uint32_t generation_ = fork_generation();
  ConditionVariable settled_;
  Outcome outcome_;
  std::exception_ptr thrown_;
};

}  // namespace oxcart
