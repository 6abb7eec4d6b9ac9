#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "oxcart/base/shared_file.h"
#include "oxcart/rpc/message.h"

namespace oxcart {

/// An encoded tree in a sealed file in memory. Each reader maps it privately, so all of them share
/// its pages until they write. Any thread may use it.
class Snapshot {
 public:
  /// How another process of this host finds it.
  struct Locator {
    std::uint64_t process;
    std::uint64_t fd;
    std::uint64_t nonce;
  };

  static std::shared_ptr<const Snapshot> of(const rpc::Payload& payload);
  static std::shared_ptr<const Snapshot> from_bytes(std::string_view bytes);
  /// Null if it has gone, or this process may not open it.
  static std::shared_ptr<const Snapshot> open(const Locator& locator);

  Snapshot(std::unique_ptr<SharedFile> file, std::uint64_t nonce);
  /// With no file, each message copies the bytes.
  explicit Snapshot(rpc::Block bytes) : shared_(std::move(bytes)) {}

  /// A copy that holds no descriptor, to keep after a subscription has ended.
  std::shared_ptr<const Snapshot> without_file() const;

  /// Only a snapshot with a file has one.
  Locator locator() const;
  std::string_view bytes() const { return {shared_.data.get(), shared_.size}; }
  /// Its blocks are the caller's own. Its body lasts as long as the snapshot. Throws `EncodeError`.
  rpc::Message message() const;

 private:
  const std::unique_ptr<SharedFile> file_;
  const std::uint64_t nonce_ = 0;
  const rpc::Block shared_;
};

}  // namespace oxcart
