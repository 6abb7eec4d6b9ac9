#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "oxcart/rpc/message.h"
#include "runtime/service_messages.h"

// What a session's requests hold besides trees. docs/wire-format.md specifies the bytes.

namespace oxcart::wire {

/// The body of a request that has `CallMode::kOpen`.
struct OpenSession {
  static void fields(auto& self, auto& io) { io.fixed(self.session).count(self.rows); }

  std::uint64_t session = 0;  ///< The caller chooses it.
  std::uint64_t rows = 1;
};

/// It ends the body of a request that has `CallMode::kInSession`.
struct SessionTrailer {
  static constexpr std::size_t kBytes = 10;

  enum class Verb : std::uint8_t {
    kCall,   ///< The rest of the message is the arguments.
    kReset,  ///< The rest of the body is a byte for each row, which is 0 for one to keep.
    kClose,
  };

  static void fields(auto& self, auto& io) {
    io.fixed(self.session).fixed(self.verb).flag(self.is_alone);
  }

  /// Takes it off the message. Throws `EncodeError`.
  static SessionTrailer take(rpc::Message& message) {
    const std::size_t rest = message.body.size() - std::min(message.body.size(), kBytes);
    const auto trailer = read<SessionTrailer>({{}, message.body.substr(rest), {}});
    if (trailer.verb > Verb::kClose) throw_malformed("a session's request has an unknown verb");
    message.body = message.body.substr(0, rest);
    return trailer;
  }

  std::uint64_t session = 0;
  Verb verb = Verb::kCall;
  /// The caller had seen the end of all its calls since the last reset.
  bool is_alone = false;
};

}  // namespace oxcart::wire
