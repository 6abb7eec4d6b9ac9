#pragma once

#include <exception>
#include <optional>
#include <string>

#include "oxcart/rpc/error.h"

namespace oxcart {

/// Why work in the background is not getting on, kept for those who wait for it.
struct BackgroundError {
  /// The exception that is being handled.
  static BackgroundError current();

  std::exception_ptr exception;
  rpc::Error error;
  bool is_lasting;  ///< Waiting will not mend it, as it would a peer that is away.
};

/// A timeout, that names its cause if there is one.
rpc::Error timeout_error(const std::string& message, const std::optional<BackgroundError>& cause);

}  // namespace oxcart
