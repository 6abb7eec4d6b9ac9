#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace oxcart::rpc {

/// The values are part of the wire format.
enum class ErrorKind : std::uint8_t {
  kOther = 0,
  kRemote = 1,  ///< The handler raised.
  kTimeout = 2,
  kPeerLost = 3,
  kNoSuchFunction = 4,
  kOverloaded = 5,
  kCancelled = 6,
  kEncode = 7,
  kBatch = 8,
  kAuth = 9,
  kGroupChanged = 10,
  kSessionLost = 11,
  kMoved =
      12,  ///< See `Request::may_move`. The caller sends the call elsewhere, and never sees it.
};

/// Why a call ended without a result.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, bool may_have_run = false)
      : std::runtime_error(message), kind_(kind), may_have_run_(may_have_run) {}

  static Error remote(std::string type_name, const std::string& message, std::string traceback) {
    Error error(ErrorKind::kRemote, message, true);
    error.type_name_ = std::move(type_name);
    error.traceback_ = std::move(traceback);
    return error;
  }

  ErrorKind kind() const { return kind_; }
  /// False only when it is certain that no handler has started, or will start, for the call.
  bool may_have_run() const { return may_have_run_; }
  const std::string& type_name() const { return type_name_; }
  const std::string& traceback() const { return traceback_; }

 private:
  ErrorKind kind_;
  bool may_have_run_;
  std::string type_name_;
  std::string traceback_;
};

}  // namespace oxcart::rpc
