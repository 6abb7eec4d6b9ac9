#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "hub.h"
#include "link.h"
#include "protocol/names.h"

namespace oxcart::rpc {

/// A node's links by name. Any thread may use it.
class Directory {
 public:
  explicit Directory(std::shared_ptr<Hub> hub) : hub_(std::move(hub)) {}

  /// Adds the link if there is none. Throws for a bad name, or the reason for closing.
  std::shared_ptr<Link> get(std::string_view name);
  /// The instance of the peer that is connected under `name`.
  std::optional<std::uint64_t> instance_of(std::string_view name) const;
  std::vector<std::shared_ptr<Link>> all() const;
  NodeStats stats() const;

  /// Forgets the links that have neither a connection nor a call.
  void retire_idle();

  /// Returns false if it was closed already.
  bool close(const Error& reason);
  void check_open() const;

 private:
  const std::shared_ptr<Hub> hub_;

  mutable std::mutex mutex_;
  NameMap<std::shared_ptr<Link>> links_;
  NodeStats retired_;
  std::optional<Error> closed_;
};

}  // namespace oxcart::rpc
