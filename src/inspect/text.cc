#include "inspect/text.h"

#include <fmt/format.h>

#include <bit>

namespace oxcart {
namespace {

// The length of the character that `bytes` starts with, or 0 if that is not UTF-8.
std::size_t character_length(std::string_view bytes) {
  constexpr std::array<char32_t, 5> kLowestByLength{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(bytes.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;
  char32_t code = lead & (0x7f >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kLowestByLength.at(length) || code > 0x10ffff || is_surrogate ? 0 : length;
}

}  // namespace

std::string as_text(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const std::size_t length = character_length(bytes);
    if (length > 0) {
      text += bytes.substr(0, length);
    } else {
      text += fmt::format("\\x{:02x}", static_cast<unsigned char>(bytes.front()));
    }
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

std::string as_json(std::string_view bytes) {
  std::string json = "\"";
  for (const char c : as_text(bytes)) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') {
      json += {'\\', c};
    } else if (byte < ' ') {
      json += fmt::format("\\u{:04x}", byte);
    } else {
      json += c;
    }
  }
  return json + '"';
}

}  // namespace oxcart
