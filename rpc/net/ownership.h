#pragma once

#include <cstdint>

#include "oxcart/base/fd.h"

namespace oxcart::rpc {

/// Whose a connection's other end is.
enum class Owner : std::uint8_t {
  kThisUser,
  kOtherUser,
  kUnknown,  ///< It seems to be on this host, but the kernel cannot name its user.
  kOtherHost,
};

/// Asks the kernel, never the other end. A dialler must have heard from the listener first, since a
/// TCP socket has no owner until it is accepted. Throws `StreamEnded` if the other end has closed,
/// and `std::system_error` if there is no descriptor to ask with.
Owner owner_of_other_end(const Fd& socket);

}  // namespace oxcart::rpc
