#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/tree/convert.h"

namespace oxcart {

/// Why a session, or a stream of `Steps`, has ended.
enum class EndReason : std::uint8_t { kClosed, kLost, kIdle, kUndefined };
inline constexpr std::array<std::string_view, 4> kEndReasons{"closed", "lost", "idle", "undefined"};

/// Runs once for each, on one of its function's workers, before its slots are used again.
using OnClose = std::function<void(const std::vector<std::int64_t>& slots, EndReason reason)>;

/// One row's tree of arrays, or a function that makes a value or a `std::shared_ptr` for each
/// session.
struct InitialState {
  // NOLINTBEGIN(google-explicit-constructor): it stands for either.
  template <typename T>
    requires(!std::invocable<T&>)
  InitialState(const T& value) : tree(to_tree(value)) {}
  template <std::invocable Make>
  InitialState(Make function)
      : make([function = std::move(function)]() mutable { return to_tree(function()); }) {}
  // NOLINTEND(google-explicit-constructor)

  Tree tree{};
  std::function<Tree()> make{};
};

/// What a function keeps for each of its sessions. Its handler takes the state first, and returns
/// a pair of the new state and the result.
struct State {
  InitialState initial;
  std::int64_t dim = 0;  ///< Of a batch's rows, in each array.
  std::size_t max_sessions = 65536;
  /// A session ends after so long with no call.
  std::optional<rpc::Duration> idle{};
  OnClose on_close{};
};

/// A streaming function whose calls share batches. `start` makes the state of the calls that join.
/// `step` takes the state of those that run, and returns a tuple of their new state, their items,
/// and which of them are done.
template <typename Start, typename Step>
struct Steps {
  Start start;
  Step step;
  OnClose on_close{};
};
template <typename Start, typename Step, typename... Close>
Steps(Start, Step, Close...) -> Steps<Start, Step>;

/// In a state, it stays the object that it is.
template <typename T>
struct detail::Converter<std::shared_ptr<T>> {
  static void write(TreeBuilder& out, const std::shared_ptr<T>& object) {
    out.leaf(Value(Opaque{std::const_pointer_cast<std::remove_const_t<T>>(object), &typeid(T)}));
  }
  static std::shared_ptr<T> read(const Subtree& in) {
    return std::static_pointer_cast<T>(in.to_object(typeid(T)));
  }
};

}  // namespace oxcart
