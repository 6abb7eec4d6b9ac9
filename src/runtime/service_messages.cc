#include "runtime/service_messages.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

namespace oxcart::wire {

using std::chrono::nanoseconds;

rpc::Payload payload_of(const rpc::Message& message) {
  return {message.schema ? std::string_view(*message.schema) : "", message.body, {}};
}

void throw_unknown_verb(std::string_view verb) {
  throw rpc::Error(rpc::ErrorKind::kNoSuchFunction,
                   fmt::format("this built-in service has no verb {:?}", verb));
}

Writer& Writer::count(std::uint64_t value) {
  put_count(packet_.body, value);
  return *this;
}

Writer& Writer::string(std::string_view value) { return count(value.size()).rest(value); }

Writer& Writer::time(TimePoint value) {
  return fixed(std::int64_t{nanoseconds(value.time_since_epoch()).count()});
}

Writer& Writer::duration(Duration value) {
  return count(nanoseconds(std::max(value, Duration::zero())).count());
}

Writer& Writer::error(const std::optional<rpc::Error>& value, ErrorDetail detail) {
  const rpc::Error& error = value.value();
  fixed(error.kind());
  if (detail == ErrorDetail::kMessage) return string(error.what());
  return string(error.type_name()).string(error.what()).string(error.traceback());
}

bool Writer::marker(char byte, bool is_present) {
  if (is_present) fixed(byte);
  return is_present;
}

Writer& Writer::rest(std::string_view bytes) {
  packet_.body += bytes;
  return *this;
}

Writer& Writer::tree(const Packet& value) {
  packet_.schema = value.schema;
  return rest(value.body);
}

Reader& Reader::flag(bool& value) {
  value = in_.take<std::uint8_t>() != 0;
  return *this;
}

Reader& Reader::time(TimePoint& value) {
  constexpr std::int64_t kLatest = std::int64_t{1} << 60;
  value = TimePoint(nanoseconds(std::clamp(in_.take<std::int64_t>(), -kLatest, kLatest)));
  return *this;
}

Reader& Reader::duration(Duration& value) {
  value = nanoseconds(in_.take_count());
  return *this;
}

Reader& Reader::error(std::optional<rpc::Error>& value, ErrorDetail detail) {
  using enum rpc::ErrorKind;
  const auto kind = in_.take<rpc::ErrorKind>();
  std::string type_name;
  std::string message;
  std::string traceback;
  if (detail == ErrorDetail::kMessage) {
    string(message);
  } else {
    string(type_name).string(message).string(traceback);
  }
  value = kind == kRemote ? rpc::Error::remote(std::move(type_name), message, std::move(traceback))
                          : rpc::Error(kind <= kGroupChanged ? kind : kOther, message);
  return *this;
}

bool Reader::marker(char byte, bool /*is_present*/) {
  ByteReader ahead = in_;
  if (ahead.take<char>() != byte) return false;
  in_ = ahead;
  return true;
}

Reader& Reader::rest(std::string_view& bytes) {
  bytes = in_.take_bytes(in_.left());
  return *this;
}

Reader& Reader::tree(Packet& value) {
  value = {std::string(schema_), std::string(in_.take_bytes(in_.left()))};
  return *this;
}

}  // namespace oxcart::wire
