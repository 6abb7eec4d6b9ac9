#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "oxcart/rpc/message.h"

namespace oxcart::rpc {

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// Uninitialised private memory.
Message::Storage allocate_bytes(std::size_t size);
/// Uninitialised private memory that is aligned as a `Block` must be.
Block allocate_block(std::size_t size);
Block copy_to_block(std::string_view bytes);
/// One core cannot keep the memory bus busy, so a large copy gets a second.
void copy_bytes(std::string_view bytes, char* target);

}  // namespace oxcart::rpc
