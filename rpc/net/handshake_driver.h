#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "net/admission.h"
#include "net/loop.h"
#include "oxcart/base/fd.h"
#include "protocol/handshake.h"
#include "transport/segment.h"
#include "transport/tls.h"

namespace oxcart::rpc {

/// Whom a dialler hopes to reach. It hangs up on any other.
struct Expectation {
  auto operator<=>(const Expectation&) const = default;

  std::string name{};  ///< Empty for any.
  /// For a peer that admits only its own user: whether it trusts another host, where it cannot
  /// check that.
  bool may_be_remote = true;
};

/// Takes a new socket through the handshake and hands it to its link, on the I/O thread.
class HandshakeDriver {
 public:
  struct Outcome {
    enum class Kind : std::uint8_t { kLinked, kHungUp, kFailed, kRefused, kAuthFailed };

    Kind kind = Kind::kLinked;
    std::string error{};
    Hello peer{};  ///< It has no name if its hello never came.
  };
  /// It is not run from the constructor, and may destroy the driver.
  using Done = std::function<void(const Outcome&)>;

  HandshakeDriver(Loop& loop, Admission& admission, Fd socket, Handshake::Role role, Done done,
                  Expectation expected = {});
  HandshakeDriver(const HandshakeDriver&) = delete;
  HandshakeDriver& operator=(const HandshakeDriver&) = delete;

 private:
  void watch(uv_poll_event event);
  void on_ready();
  /// Returns false when it needs more input.
  bool advance();
  bool secure();
  void greet();
  void check_user();
  bool move_to_local_socket();
  bool may_share_memory_over(const Fd& socket) const;
  void decide();
  void map_inbound();
  void log_staying_on_socket(const std::exception& error) const;
  void hand_over();
  void finish(Outcome::Kind kind, std::string error);

  std::size_t receive(std::span<char> into);
  void send(std::string_view record, const Fd* attachment = nullptr);

  Loop& loop_;
  Admission& admission_;
  const Limits& limits_;
  Done done_;
  const Expectation expected_;

  Fd socket_;
  bool is_unix_;
  const std::string own_host_;
  std::uint64_t bytes_read_ = 0;
  std::unique_ptr<Tls> tls_;
  Handshake handshake_;
  Admission::ReservedLink reserved_;
  Fd attachment_;
  std::shared_ptr<Segment> outbound_;
  std::shared_ptr<Segment> inbound_;
  std::optional<Watch> watch_;
  Timer deadline_;
};

}  // namespace oxcart::rpc
