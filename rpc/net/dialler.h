#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/admission.h"
#include "net/endpoint.h"
#include "net/handshake_driver.h"
#include "net/loop.h"
#include "protocol/dial_pace.h"
#include "protocol/dial_progress.h"

namespace oxcart::rpc {

/// Keeps a link to one address, on the I/O thread.
class Dialler {
 public:
  Dialler(Loop& loop, Admission& admission, Address address, Expectation expected = {});
  Dialler(const Dialler&) = delete;
  Dialler& operator=(const Dialler&) = delete;

  /// Starts dialling again if the link that it was resting on is cut, gone or in doubt.
  void check_link();
  /// Whether the peer that it last reached has a stream, which may need it to resume.
  bool has_stream() const { return link() != nullptr; }
  bool has_failed_auth() const { return failed_auth_; }
  /// The address, and where it leads or why it does not.
  std::string status() const;
  DialStatus progress() const { return progress_.status(); }

 private:
  std::shared_ptr<Link> link() const { return peer_ ? admission_.link_to(*peer_) : nullptr; }
  void dial();
  void try_next_endpoint();
  void on_connect_finished();
  void on_handshake_ended(const HandshakeDriver::Outcome& outcome);
  void give_up_after(Duration timeout, const char* action);
  void note_failure(const std::exception& error);
  void note_refusal(const std::string& reason, Duration took);
  void log_once(LogLevel level);
  void tell_link(FailureDetector::Redial redial) const;
  void end_attempt();
  void retry_later();

  Loop& loop_;
  Admission& admission_;
  const Address address_;
  const Expectation expected_;
  DialPace pace_;
  TimePoint connected_at_;
  DialProgress progress_;
  std::optional<Hello> peer_;              // The last that it reached.
  std::optional<TimePoint> linked_since_;  // While it rests.
  std::string last_error_ = "no answer yet";
  std::string last_logged_;
  bool failed_auth_ = false;

  // One attempt, in the order of its stages.
  std::optional<Lookup> lookup_;
  std::vector<Endpoint> endpoints_;
  bool peer_is_absent_ = false;  // Every endpoint so far has said so.
  Fd socket_;
  std::optional<Watch> connecting_;
  std::optional<HandshakeDriver> handshake_driver_;
  std::optional<Timer> timer_;
};

}  // namespace oxcart::rpc
