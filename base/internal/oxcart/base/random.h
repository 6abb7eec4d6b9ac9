#pragma once

#include <cstdint>
#include <random>

namespace oxcart {

/// Never 0.
inline std::uint64_t random_id() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1)(device);
}

}  // namespace oxcart
