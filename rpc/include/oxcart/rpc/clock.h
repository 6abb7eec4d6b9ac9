#pragma once

#include "oxcart/base/clock.h"

namespace oxcart::rpc {

using oxcart::after;
using oxcart::Clock;
using oxcart::Duration;
using oxcart::in_seconds;
using oxcart::Interrupt;
using oxcart::kNever;
using oxcart::TimePoint;

}  // namespace oxcart::rpc
