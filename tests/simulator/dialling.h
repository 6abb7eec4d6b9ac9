#pragma once

#include <memory>
#include <optional>
#include <string>

#include "link.h"
#include "process.h"
#include "protocol/dial_pace.h"
#include "protocol/handshake.h"

namespace oxcart::rpc::simulator {

/// Drives a handshake as rpc/net/handshake_driver.cc and rpc/net/admission.cc do.
class FakeHandshakeDriver {
 public:
  enum class Outcome : std::uint8_t { kPending, kLinked, kFailed };

  FakeHandshakeDriver(Process& process, FakeSocket socket, Handshake::Role role,
                      Duration timeout = Duration::max());
  FakeHandshakeDriver(const FakeHandshakeDriver&) = delete;
  FakeHandshakeDriver& operator=(const FakeHandshakeDriver&) = delete;
  ~FakeHandshakeDriver();

  Outcome step();
  const Hello& theirs() const { return handshake_.theirs(); }

 private:
  Outcome advance();
  void decide();

  Process& process_;
  FakeSocket socket_;
  Handshake handshake_;
  const TimePoint deadline_;
  std::shared_ptr<FakeLink> claimed_;
  std::uint64_t attempt_ = 0;
  bool offers_segment_ = false;
};

/// Keeps a link to one address, as rpc/net/dialler.cc does.
class FakeDialler {
 public:
  FakeDialler(Process& process, const Address& address);

  void step();
  void check_link();
  bool has_stream() const { return link() != nullptr; }

 private:
  FakeLink* link() const;
  void dial();
  void on_connect_finished();
  void on_handshake_ended(FakeHandshakeDriver::Outcome outcome);
  void retry_later(FailureDetector::Redial redial);

  Process& process_;
  Host& target_;
  DialPace pace_;
  std::optional<Hello> peer_;
  std::optional<TimePoint> linked_since_;
  TimePoint timer_ = kNever;
  std::optional<TimePoint> connects_at_;
  std::optional<FakeHandshakeDriver> handshake_;
};

}  // namespace oxcart::rpc::simulator
