#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "link/destination.h"

namespace oxcart::rpc {

class Directory;

/// What a routed call needs in order to be sent again, and the rules for when it is.
///
/// One that surely has not run goes to another match, or waits for one. One that was refused for
/// want of room tries each match once. One that may have run goes again only while it has retries.
/// Only the thread that has just ended an attempt uses this, but for `set_deadline`.
class Resend {
 public:
  /// It copies the payload, unless that is sure to stay as it is until the call has ended.
  Resend(std::weak_ptr<Directory> directory, std::string_view to,
         const Destination::Submission& submission, std::uint32_t retries);
  Resend(const Resend&) = delete;
  Resend& operator=(const Resend&) = delete;

  /// A socket that sends this shares its blocks, in place of another copy.
  const Payload& payload() const { return *payload_; }
  /// A streaming call has the deadline of its reader's wait.
  void set_deadline(TimePoint deadline) { deadline_ = deadline; }

  /// An attempt at `from` has ended in `error`. Returns whether the call goes on.
  bool send_again(const std::shared_ptr<CallState>& call, const Error& error,
                  const Destination& from);
  /// The error of the whole call, whose last attempt has ended in `error`.
  Error conclude(const Error& error) const;

 private:
  void copy_payload();

  const std::weak_ptr<Directory> directory_;
  const std::string to_;
  const std::string function_;
  const CallTerms terms_;
  std::atomic<TimePoint> deadline_;
  std::uint32_t retries_;
  std::vector<const Destination*> refused_by_;
  std::optional<Error> earlier_;  // The latest, unless one before it may have run and it has not.

  const Payload* payload_;  // The caller's, or `copy_`.
  Payload copy_;
  std::string schema_and_body_;
  std::vector<std::string_view> blocks_;
  std::vector<std::shared_ptr<char>> block_owners_;
};

}  // namespace oxcart::rpc
