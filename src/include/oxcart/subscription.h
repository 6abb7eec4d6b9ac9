#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/deadline.h"
#include "oxcart/tree/convert.h"

namespace oxcart {

class Subscriber;

template <typename T = Tree>
struct Published {
  std::int64_t version;
  T tree;  ///< The caller's own: writing to it changes no other.
};

/// Follows the newest value of a topic, until it is closed or destroyed. Any thread may use it.
class Subscription {
 public:
  Subscription(Subscription&&) = default;
  ~Subscription();

  template <typename T = Tree>
  std::optional<Published<T>> latest() const {
    const std::optional<Published<>> value = latest_tree();
    return value ? std::optional(convert<T>(*value)) : std::nullopt;
  }
  /// Waits for a version above `newer_than`, or for the first value of a publisher that has taken
  /// the place of the last one. Throws `rpc::Error` if none comes.
  template <typename T = Tree>
  Published<T> wait(std::int64_t newer_than = 0, Deadline until = {}) const {
    return convert<T>(wait_for_tree(newer_than, until));
  }
  /// How many values have come. Unlike the version, it rises with each.
  std::uint64_t count() const;
  /// The last value stays.
  void close();

 private:
  friend class Peer;

  explicit Subscription(std::shared_ptr<Subscriber> subscriber)
      : subscriber_(std::move(subscriber)) {}

  template <typename T>
  static Published<T> convert(const Published<>& value) {
    return {value.version, from_tree<T>(value.tree)};
  }
  std::optional<Published<>> latest_tree() const;
  Published<> wait_for_tree(std::int64_t newer_than, Deadline until) const;

  std::shared_ptr<Subscriber> subscriber_;
};

}  // namespace oxcart
