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
    static void fields(auto& self, auto& io) {
      io.fixed(self.process).fixed(self.fd).fixed(self.nonce);
    }

    std::uint64_t process;
    std::uint64_t fd;
    std::uint64_t nonce;
  };

  static std::shared_ptr<const Snapshot> of(const rpc::Payload& payload);
  static std::shared_ptr<const Snapshot> from_bytes(std::string_view bytes);
  /// Null if it has gone, or this process may not open it.
  static std::shared_ptr<const Snapshot> open(const Locator& locator);

  // A copy that comes in pieces has a label in place of a nonce, which says what it is a copy of.

  /// Nobody may read a byte before `fill` has written it. Writing the last one seals the file.
  static std::shared_ptr<const Snapshot> blank(std::uint64_t size, std::string_view label);
  void fill(std::uint64_t offset, std::string_view piece) const;
  /// Like `open`, and null too if another user made it.
  static std::shared_ptr<const Snapshot> open_own(const Locator& locator, std::string_view label);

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
