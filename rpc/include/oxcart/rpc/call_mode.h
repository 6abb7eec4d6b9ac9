#pragma once

#include <cstdint>

namespace oxcart::rpc {

/// What a request asks of its function. The values are part of the wire format.
enum class CallMode : std::uint8_t {
  kCall = 0,
  kStream = 1,     ///< Any number of items come before its answer.
  kOpen = 2,       ///< It opens a session.
  kInSession = 3,  ///< It is bound to one life of its link, and fails with `kSessionLost` after it.
};

}  // namespace oxcart::rpc
