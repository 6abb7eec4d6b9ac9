#pragma once

#include <gtest/gtest.h>
#include <poll.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <string>
#include <string_view>
#include <thread>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/message.h"

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

namespace oxcart::rpc {

using namespace std::chrono_literals;

/// Bounds waits that should succeed. Only a failing test takes this long.
inline constexpr Duration kLongTimeout = 30s;

inline constexpr std::string_view kToken = "correct horse battery staple";

/// The text of the `Exception` that `action` throws.
template <typename Exception, typename Action>
std::string thrown(Action action) {
  try {
    action();
  } catch (const Exception& exception) {
    return exception.what();
  }
  return "(nothing was thrown)";
}

template <typename Condition>
bool eventually(Condition condition) {
  const TimePoint until = Clock::now() + kLongTimeout;
  while (!condition()) {
    if (Clock::now() > until) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

inline bool is_ready(int fd, short events, Duration within = {}) {
  pollfd request{fd, events, 0};
  return poll(&request, 1, static_cast<int>(within / 1ms)) == 1;
}

/// Bytes that repeat only at a prime period, so that a misplaced piece shows.
inline std::string noise(std::size_t size, unsigned seed = 1) {
  std::minstd_rand random(seed);
  std::string bytes(std::min<std::size_t>(size, 4099), '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  while (bytes.size() < size) bytes += bytes.substr(0, size - bytes.size());
  return bytes;
}

/// Bytes from pairs of hex digits, with any spaces between the pairs.
inline std::string hex(std::string_view digits) {
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if (digits[i] == ' ') continue;
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(i++, 2)), nullptr, 16));
  }
  return bytes;
}

inline std::string_view view(const Block& block) { return {block.data.get(), block.size}; }

/// It is directly under /tmp, because a socket's path must be short.
class TemporaryFolder {
 public:
  TemporaryFolder() { EXPECT_NE(mkdtemp(path_.data()), nullptr); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  std::string file(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = "/tmp/oxcart-test-XXXXXX";
};

}  // namespace oxcart::rpc
