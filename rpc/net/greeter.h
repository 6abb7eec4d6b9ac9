#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "net/admission.h"
#include "net/loop.h"
#include "os/fd.h"
#include "protocol/handshake.h"
#include "transport/segment.h"

namespace oxcart::rpc {

/// Takes a new socket through the handshake and hands it to its link, on the I/O thread.
class Greeter {
 public:
  /// `error` is empty on success. `peer` has no name if its hello never came. The callback is not
  /// run from the constructor, and may destroy the greeter.
  using Done = std::function<void(const Hello& peer, const std::string& error)>;

  Greeter(Loop& loop, Admission& admission, Fd socket, Handshake::Role role, Done done);
  Greeter(const Greeter&) = delete;
  Greeter& operator=(const Greeter&) = delete;

 private:
  void watch();
  void on_ready();
  /// Returns false when it needs more input.
  bool advance();
  bool move_to_local_socket();
  void decide();
  void map_inbound();
  void hand_over();
  void finish(const std::string& error);

  Loop& loop_;
  Admission& admission_;
  Done done_;
  Fd socket_;
  bool is_unix_;
  Handshake handshake_;
  Admission::Claim claim_;
  Fd attachment_;
  std::shared_ptr<Segment> outbound_;
  std::shared_ptr<Segment> inbound_;
  std::optional<Watch> watch_;
  Timer deadline_;
};

}  // namespace oxcart::rpc
