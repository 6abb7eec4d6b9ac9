#pragma once

#include <cstdint>
#include <span>

#include "oxcart/batching/copy_plan.h"

namespace oxcart {

/// How many threads share a plan of so many bytes.
std::int64_t threads_for(std::int64_t bytes);
void fill_on_host(char* target, std::int64_t bytes, const Pattern& pattern);
/// `bytes` is the total.
void run_on_host(std::span<const CopyPlan::Copy> copies, std::int64_t bytes);

}  // namespace oxcart
