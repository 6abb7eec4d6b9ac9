#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>

// What the fuzz targets share.

// libFuzzer looks for these names.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerInitialize(int* argc, char*** argv);
// NOLINTEND(readability-identifier-naming)

namespace oxcart::fuzz {

/// Ends each step, in an input that is a script.
inline constexpr std::string_view kEndOfStep = "\xf5\xf6";

/// Aborts, which no handler of expected errors can swallow.
inline void require(bool holds, const char* invariant) {
  if (holds) return;
  std::fprintf(stderr, "broken invariant: %s\n", invariant);
  std::abort();
}

/// The fuzzer's bytes. Numbers past their end are 0.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}
  Input(const std::uint8_t* data, std::size_t size)
      : rest_(reinterpret_cast<const char*>(data), size) {}

  bool empty() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

  std::string_view take_bytes(std::size_t most) {
    const std::string_view bytes = rest_.substr(0, most);
    rest_.remove_prefix(bytes.size());
    return bytes;
  }

  /// What precedes the next `separator`, or all that is left. Unlike a length in front, a separator
  /// stays right when a mutation inserts or erases bytes.
  std::string_view take_until(std::string_view separator) {
    const std::string_view bytes = take_bytes(rest_.find(separator));
    take_bytes(separator.size());
    return bytes;
  }

  template <typename T>
  T take() {
    T value{};
    take_bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::uint8_t byte() { return take<std::uint8_t>(); }

 private:
  std::string_view rest_;
};

/// Writes `seeds` into the corpus, which is the first folder on the command line, if there is one.
inline void plant(std::span<const std::string> seeds, int argc, char** argv) {
  const std::span<char*> arguments(argv + 1, argv + argc);
  const auto corpus = std::ranges::find_if(arguments, [](const char* argument) {
    std::error_code ignored;
    return std::filesystem::is_directory(argument, ignored);
  });
  if (corpus == arguments.end()) return;
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    std::ofstream(std::filesystem::path(*corpus) / ("seed-" + std::to_string(i)), std::ios::binary)
        << seeds[i];
  }
}

}  // namespace oxcart::fuzz
