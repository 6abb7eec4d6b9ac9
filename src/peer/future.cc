#include "oxcart/future.h"

#include "codec/decoder.h"
#include "functions/function.h"

namespace oxcart {

bool Future::wait(rpc::TimePoint until, rpc::Interrupt interrupt) const {
  if (local_ && !done() && until > rpc::Clock::now()) local_->check_can_wait();
  return call_.wait(until, interrupt);
}

Tree Future::result() const {
  wait();
  return decode(call_.reply(), rules_);
}

}  // namespace oxcart
