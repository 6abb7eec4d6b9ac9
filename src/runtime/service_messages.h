#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "oxcart/tree/detail/bytes.h"

// How built-in services encode their messages. docs/wire-format.md specifies the bytes.
//
// A message is a struct that lists its fields once, for both the writer and the reader:
//
//   static void fields(auto& self, auto& io) { io.string(self.key).count(self.round); }
//
// A request also has a `kVerb`. The table of a service is a `std::variant` of its requests, which
// `read_request` picks from.

namespace oxcart::wire {

/// An encoded message that owns its bytes. It has a schema only if it holds a tree.
struct Packet {
  rpc::Payload payload() const { return {schema, body, {}}; }

  std::string schema{};
  std::string body{};
};

/// The message's schema and body.
rpc::Payload payload_of(const rpc::Message& message);

/// How much of an error a message carries.
enum class ErrorDetail : std::uint8_t {
  kMessage,  ///< Its kind and message.
  kAll,      ///< Its kind, type name, message and traceback.
};

/// Each method appends a field. `Reader` has the same methods.
class Writer {
 public:
  Packet finish() && { return std::move(packet_); }

  /// Its bytes as they are in memory.
  template <typename T>
  Writer& fixed(const T& value) {
    put(packet_.body, value);
    return *this;
  }
  Writer& flag(bool value) { return fixed(value); }
  Writer& count(std::uint64_t value);
  Writer& string(std::string_view value);
  /// An `i64` of nanoseconds.
  Writer& time(TimePoint value);
  /// A count of nanoseconds. A negative duration is written as none.
  Writer& duration(Duration value);
  /// It must not be empty.
  Writer& error(const std::optional<rpc::Error>& value, ErrorDetail detail);
  /// Writes `byte` if `is_present`, and returns that. A reader returns whether the byte is next.
  bool marker(char byte, bool is_present);

  template <typename Record>
  Writer& record(const Record& value) {
    Record::fields(value, *this);
    return *this;
  }
  /// A count, and that many records.
  template <typename Record>
  Writer& list(const std::vector<Record>& values) {
    return count(values.size()).until_end(values);
  }

  // These take up the rest of the message.

  template <typename Record>
  Writer& until_end(const std::vector<Record>& values) {
    for (const Record& value : values) record(value);
    return *this;
  }
  /// Fields that an earlier release does not send.
  template <typename Record>
  Writer& optional(const std::optional<Record>& value) {
    return value ? record(*value) : *this;
  }
  Writer& rest(std::string_view bytes);
  /// An encoded tree with no blocks, whose schema becomes the message's.
  Writer& tree(const Packet& value);

 private:
  Packet packet_;
};

/// Each method takes a field, or throws `EncodeError`. Views point into the payload.
class Reader {
 public:
  explicit Reader(const rpc::Payload& payload) : schema_(payload.schema), in_(payload.body) {}

  template <typename T>
  Reader& fixed(T& value) {
    value = in_.take<T>();
    return *this;
  }
  Reader& flag(bool& value);
  template <std::integral T>
  Reader& count(T& value) {
    static_assert(sizeof(T) == sizeof(std::uint64_t));
    value = static_cast<T>(in_.take_count());
    return *this;
  }
  template <typename Text>
  Reader& string(Text& value) {
    value = in_.take_string();
    return *this;
  }
  /// The time is small enough to add to others without overflow, whatever the bytes are.
  Reader& time(TimePoint& value);
  Reader& duration(Duration& value);
  Reader& error(std::optional<rpc::Error>& value, ErrorDetail detail);
  bool marker(char byte, bool /*is_present*/);

  template <typename Record>
  Reader& record(Record& value) {
    Record::fields(value, *this);
    return *this;
  }
  template <typename Record>
  Reader& list(std::vector<Record>& values) {
    for (std::uint64_t left = in_.take_length(); left > 0; --left) record(values.emplace_back());
    return *this;
  }

  template <typename Record>
  Reader& until_end(std::vector<Record>& values) {
    while (in_.left() > 0) record(values.emplace_back());
    return *this;
  }
  template <typename Record>
  Reader& optional(std::optional<Record>& value) {
    return in_.left() > 0 ? record(value.emplace(Record{})) : *this;
  }
  Reader& rest(std::string_view& bytes);
  Reader& tree(Packet& value);

 private:
  std::string_view schema_;
  ByteReader in_;
};

/// A message with no fields.
struct Empty {
  static void fields(auto& /*self*/, auto& /*io*/) {}
};

template <typename Message>
Packet write(const Message& message) {
  Writer writer;
  writer.record(message);
  return std::move(writer).finish();
}

/// Ignores any bytes after the last field, which a later release may have added.
template <typename Message>
Message read(const rpc::Payload& payload) {
  Message message{};
  Reader(payload).record(message);
  return message;
}

template <typename Message>
Message read_reply(const rpc::Message& message) {
  return read<Message>(payload_of(message));
}

[[noreturn]] void throw_unknown_verb(std::string_view verb);

/// Reads the request of `Table` that has that verb. Throws `kNoSuchFunction` if there is none.
template <typename Table, std::size_t Index = 0>
Table read_request(std::string_view verb, const rpc::Payload& payload) {
  if constexpr (Index == std::variant_size_v<Table>) {
    throw_unknown_verb(verb);
  } else {
    using Request = std::variant_alternative_t<Index, Table>;
    if (verb == Request::kVerb) return read<Request>(payload);
    return read_request<Table, Index + 1>(verb, payload);
  }
}

}  // namespace oxcart::wire
