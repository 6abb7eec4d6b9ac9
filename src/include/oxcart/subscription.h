#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/batching/tree.h"
#include "oxcart/rpc/clock.h"

namespace oxcart {

class Subscriber;

struct Published {
  std::int64_t version;
  Tree tree;  ///< The caller's own: writing to it changes no other.
};

/// Follows the newest value of a topic, until it is closed or destroyed. Any thread may use it.
class Subscription {
 public:
  explicit Subscription(std::shared_ptr<Subscriber> subscriber)
      : subscriber_(std::move(subscriber)) {}
  Subscription(Subscription&&) = default;
  ~Subscription() { close(); }

  std::optional<Published> latest() const;
  /// Waits for a version above `newer_than`, or for the first value of a publisher that has taken
  /// the place of the last one. Throws `rpc::Error` if none comes.
  Published wait(std::int64_t newer_than = 0, rpc::TimePoint until = rpc::kNever,
                 rpc::Interrupt interrupt = nullptr) const;
  /// The last value stays.
  void close();

 private:
  std::shared_ptr<Subscriber> subscriber_;
};

}  // namespace oxcart
