#pragma once

#include <cstdint>
#include <memory>

#include "link.h"

namespace oxcart::rpc::simulator {

/// Takes the items of one call as rpc/link/streaming_call.cc does, and rests now and then.
class FakeReader {
 public:
  FakeReader(Process& process, std::shared_ptr<FakeCall> call);

  /// Returns false once the call has ended, and its last item has been taken.
  bool step();

 private:
  void rest();
  void take();
  void begin_wait();

  Process& process_;
  const std::shared_ptr<FakeCall> call_;
  TimePoint rests_until_;
  std::uint64_t taken_ = 0;
  std::uint32_t unreported_ = 0;
  bool is_waiting_ = false;
};

}  // namespace oxcart::rpc::simulator
