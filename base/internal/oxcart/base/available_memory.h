#pragma once

#include <cstdint>
#include <filesystem>

namespace oxcart {

/// The bytes that this process could still fill without swapping, on its host and within the limits
/// of its control groups.
std::int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace oxcart
