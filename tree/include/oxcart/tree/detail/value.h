#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>
#include <variant>

#include "oxcart/tree/detail/bytes.h"

namespace oxcart {

/// An integer that does not fit 64 bits, in little-endian two's complement.
struct BigInt {
  std::string bytes;
};

struct Bytes {
  std::string bytes;
};

/// A Python object that only Python can open.
struct Pickled {
  /// It starts the `type_name` of a mapping, which a batched function opens.
  static constexpr std::string_view kMappingPrefix = "mapping ";

  bool is_mapping() const { return type_name.starts_with(kMappingPrefix); }

  std::string type_name;
  std::string bytes;
};

/// An exception that a batched handler returned in place of one call's item.
struct Failure {
  std::string type_name;
  std::string message;
  std::string traceback;
};

/// A value such as an enum's member, a path or a set: its type, and a literal that stands for it.
struct TypedValue {
  bool is_set() const { return type_name == "builtins:set" || type_name == "builtins:frozenset"; }

  std::string type_name;  ///< "module:qualified.name", and ":NAME" after that for an enum's member.
  std::string literal;
};

/// An object of the server's program, which a session or a stream keeps. It cannot be sent.
struct Opaque {
  std::shared_ptr<void> object;
  const std::type_info* type;
};

/// A plain leaf. `monostate` is None.
using Value = std::variant<std::monostate, bool, std::int64_t, BigInt, double, std::complex<double>,
                           std::string, Bytes, Pickled, Failure, TypedValue, Opaque>;

/// The first byte of an encoded leaf or literal. Those of values follow the order of `Value`,
/// except that a `TypedValue` is a `kObject`.
enum class Tag : std::uint8_t {
  kNone,
  kBool,
  kInt,
  kBigInt,
  kFloat,
  kComplex,
  kString,
  kBytes,
  kObject,  ///< A pickle or a literal, after a type's name.
  kFailure,
  // In literals only.
  kTuple = 16,
  kList,
  kDict,
  // In leaves only.
  kArray = 32,
  kComposite,
};

void put_value(std::string& out, const Value& value);
Value take_value(Tag tag, ByteReader& in);

/// Equal in type and in every bit, so NaN equals itself and 1 differs from 1.0.
bool identical(const Value& a, const Value& b);
std::size_t hash_value(const Value& value);
/// A short text for messages.
std::string describe(const Value& value);

// A literal is an encoded value, or a tuple, list or dict of literals. Keys are literals, so they
// are compared as bytes.

std::string string_literal(std::string_view text);
std::string int_literal(std::int64_t number);
/// Whether the bytes of a `kObject` are a literal. No pickle starts as one does.
inline bool is_literal(std::string_view bytes) {
  return !bytes.empty() && static_cast<Tag>(bytes.front()) < Tag::kArray;
}
/// The key as it is written in a leaf's path.
std::string describe_key(std::string_view literal);

}  // namespace oxcart
