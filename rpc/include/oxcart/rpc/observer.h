#pragma once

#include <cstdint>
#include <string_view>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"

namespace oxcart::rpc {

struct EndedCall {
  std::uint64_t id = 0;  ///< The server knows it as `Request::id`.
  std::string_view peer;
  std::string_view function;
  TimePoint start;
  const Error* error = nullptr;
};

/// Is told of the calls that a node makes, but for those to reserved functions.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  /// Runs before the caller can see the end, on any thread. It must not block, throw or use the
  /// node.
  virtual void on_ended(const EndedCall& call) = 0;
};

}  // namespace oxcart::rpc
