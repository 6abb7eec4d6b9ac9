#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "net/endpoint.h"
#include "oxcart/base/fd.h"

// Non-blocking stream sockets. All of these throw `std::system_error`.

namespace oxcart::rpc {

/// `name` is for error messages. A socket file that nobody listens on is replaced.
Fd listen_on(const Endpoint& endpoint, std::string_view name);
/// Empty when no connection is waiting.
Fd accept_from(const Fd& listener);

/// The socket turns writable when the attempt is over. Then call `finish_connect`.
Fd start_connect(const Endpoint& endpoint);
void finish_connect(const Fd& socket);

/// Throws `StreamEnded` if the connection has gone.
Endpoint other_end(const Fd& socket);
/// For the log: an IP address, or a process on this host.
std::string describe_other_end(const Fd& socket);
/// For a Unix socket: who opened its other end.
ucred credentials_of(const Fd& socket);

// These two throw `StreamEnded` instead.

/// Sends a record that is small enough for a fresh socket's buffer, with a descriptor if given.
void send_record(const Fd& socket, std::string_view bytes, const Fd* attachment = nullptr);
/// Returns 0 when nothing has arrived. A descriptor that came along replaces `attachment`.
std::size_t receive_some(const Fd& socket, std::span<char> into, Fd& attachment);

/// Where a peer that listens on TCP is reached from its own host. The abstract namespace leaves
/// nothing behind, and has the same reach as loopback.
Endpoint local_endpoint(std::uint64_t instance);

}  // namespace oxcart::rpc
