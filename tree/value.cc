#include "oxcart/tree/detail/value.h"

#include <fmt/format.h>

#include <functional>
#include <utility>

#include "oxcart/base/cases.h"

namespace oxcart {
namespace {

std::string encoded(const Value& value) {
  std::string bytes;
  put_value(bytes, value);
  return bytes;
}

// Cuts a long text, at a character's boundary, and escapes control characters. Raw bytes outside
// ASCII are escaped too, since a message must be UTF-8.
std::string excerpt(std::string_view text, bool raw = false) {
  constexpr std::size_t kLongest = 60;
  constexpr std::size_t kLongestCharacter = 4;
  std::string out;
  for (const unsigned char c : text) {
    const bool continues = !raw && (c & 0xc0) == 0x80;
    if (out.size() >= kLongest + (continues ? kLongestCharacter : 0)) return out + "...";
    const bool escaped = c < ' ' || c == 0x7f || (raw && c > 0x7f);
    out += escaped ? fmt::format("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  return out;
}

std::string describe_literal(ByteReader& in, int depth) {
  constexpr int kDeepest = 8;
  const auto tag = in.take<Tag>();
  if (tag != Tag::kTuple) return describe(take_value(tag, in));
  if (depth == kDeepest) throw_malformed("a key is too deep to print");
  std::string text = "(";
  for (std::uint64_t left = in.take_length(); left > 0; --left) {
    text += describe_literal(in, depth + 1) + (left > 1 ? ", " : "");
  }
  return text + ")";
}

// Whether the literal is a number, a text or None.
bool is_scalar(std::string_view literal) {
  return !literal.empty() && static_cast<Tag>(literal.front()) < Tag::kObject;
}

std::string describe_typed(const TypedValue& typed) {
  const std::string type = excerpt(typed.type_name, /*raw=*/true);
  if (!is_scalar(typed.literal)) return fmt::format("<{}>", type);
  return fmt::format("<{} {}>", type, excerpt(describe_key(typed.literal)));
}

Value take_object(ByteReader& in) {
  std::string type_name(in.take_string());
  std::string bytes(in.take_string());
  if (is_literal(bytes)) return TypedValue{std::move(type_name), std::move(bytes)};
  return Pickled{std::move(type_name), std::move(bytes)};
}

}  // namespace

void put_value(std::string& out, const Value& value) {
  put(out,
      std::holds_alternative<TypedValue>(value) ? Tag::kObject : static_cast<Tag>(value.index()));
  std::visit(Cases{[](std::monostate) {}, [&](const std::string& text) { put_string(out, text); },
                   [&](const BigInt& number) { put_string(out, number.bytes); },
                   [&](const Bytes& bytes) { put_string(out, bytes.bytes); },
                   [&](const Pickled& object) {
                     put_string(out, object.type_name);
                     put_string(out, object.bytes);
                   },
                   [&](const TypedValue& typed) {
                     put_string(out, typed.type_name);
                     put_string(out, typed.literal);
                   },
                   [&](const Failure& failure) {
                     put_string(out, failure.type_name);
                     put_string(out, failure.message);
                     put_string(out, failure.traceback);
                   },
                   [](const Opaque&) {
                     throw EncodeError("an object of a state cannot travel, or be compared");
                   },
                   [&](const auto& number) { put(out, number); }},
             value);
}

Value take_value(Tag tag, ByteReader& in) {
  const auto text = [&in] { return std::string(in.take_string()); };
  switch (tag) {
    case Tag::kNone:
      return std::monostate{};
    case Tag::kBool:
      return in.take<std::uint8_t>() != 0;
    case Tag::kInt:
      return in.take<std::int64_t>();
    case Tag::kBigInt:
      return BigInt{text()};
    case Tag::kFloat:
      return in.take<double>();
    case Tag::kComplex:
      return std::complex<double>{in.take<double>(), in.take<double>()};
    case Tag::kString:
      return text();
    case Tag::kBytes:
      return Bytes{text()};
    case Tag::kObject:
      return take_object(in);
    case Tag::kFailure:
      return Failure{text(), text(), text()};
    default:
      throw_malformed(fmt::format("unknown tag {}", static_cast<int>(tag)));
  }
}

bool identical(const Value& a, const Value& b) {
  return a.index() == b.index() && encoded(a) == encoded(b);
}

std::size_t hash_value(const Value& value) { return std::hash<std::string>{}(encoded(value)); }

std::string describe(const Value& value) {
  return std::visit(
      Cases{[](std::monostate) -> std::string { return "None"; },
            [](bool flag) -> std::string { return flag ? "True" : "False"; },
            [](std::int64_t number) { return std::to_string(number); },
            [](const BigInt& number) {
              return fmt::format("<int of {} bytes>", number.bytes.size());
            },
            [](double number) {
              const std::string text = fmt::format("{}", number);
              return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0"
                                                                                : text;
            },
            [](std::complex<double> z) { return fmt::format("({}{:+}j)", z.real(), z.imag()); },
            [](const std::string& text) { return "'" + excerpt(text) + "'"; },
            [](const Bytes& bytes) { return "b'" + excerpt(bytes.bytes, /*raw=*/true) + "'"; },
            [](const Pickled& object) { return "<pickled " + excerpt(object.type_name) + ">"; },
            [](const TypedValue& typed) { return describe_typed(typed); },
            [](const Opaque&) -> std::string { return "<object>"; },
            [](const Failure& failure) { return "<" + excerpt(failure.type_name) + ">"; }},
      value);
}

std::string string_literal(std::string_view text) {
  std::string bytes;
  put(bytes, Tag::kString);
  put_string(bytes, text);
  return bytes;
}

std::string int_literal(std::int64_t number) { return encoded(number); }

std::string describe_key(std::string_view literal) {
  try {
    ByteReader in(literal);
    if (literal.starts_with(static_cast<char>(Tag::kObject))) {  // An enum goes by its value.
      in.take<Tag>();
      const std::string_view type_name = in.take_string();
      const std::string_view plain = in.take_string();
      return is_scalar(plain) ? describe_key(plain) : "<" + excerpt(type_name, /*raw=*/true) + ">";
    }
    if (literal.starts_with(static_cast<char>(Tag::kString))) {
      in.take<Tag>();
      return std::string(in.take_string());
    }
    return describe_literal(in, 0);
  } catch (const EncodeError&) {
    return "<key>";
  }
}

}  // namespace oxcart
