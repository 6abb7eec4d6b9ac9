#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "directory.h"
#include "protocol/handshake.h"
#include "protocol/names.h"

namespace oxcart::rpc {

/// Keeps names unique among a node's connections, finished or not. For the I/O thread.
class Admission {
 public:
  /// Holds a name for a handshake that has accepted it and awaits the other end's verdict.
  using Claim = std::shared_ptr<const std::uint64_t>;

  Admission(Hello own, Directory& directory) : own_(std::move(own)), directory_(directory) {}

  const Hello& own() const { return own_; }

  /// Why the peer cannot be admitted, if it cannot.
  std::optional<std::string> objection(const Handshake& handshake) const;
  Claim claim(const Hello& peer);
  void admit(const Handshake& handshake, std::unique_ptr<Stream> stream);

  /// Whether dialling that very peer again would be pointless.
  bool is_linked(const Hello& peer) const;

 private:
  Hello own_;
  Directory& directory_;
  NameMap<std::uint64_t> claims_;
};

}  // namespace oxcart::rpc
