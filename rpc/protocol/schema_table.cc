#include "protocol/schema_table.h"

#include <fmt/format.h>

#include "protocol/frame.h"

namespace oxcart::rpc {

SchemaTable::Reference SchemaTable::refer(std::string_view schema) {
  if (schema.empty() || schema.size() > kMaxSchemaBytes) return {kNoSlot, schema};
  const auto is_known = [&] { return slots_[last_] && *slots_[last_] == schema; };
  if (is_known()) return {last_, {}};
  last_ = static_cast<std::uint16_t>(std::hash<std::string_view>{}(schema) % kSlots);
  if (is_known()) return {last_, {}};
  slots_[last_] = std::make_shared<const std::string>(schema);
  return {last_, schema};
}

std::shared_ptr<const std::string> SchemaTable::resolve(Reference reference) {
  if (reference.slot == kNoSlot) return std::make_shared<const std::string>(reference.bytes);
  if (reference.slot >= kSlots || reference.bytes.size() > kMaxSchemaBytes) {
    throw ProtocolError(fmt::format("a schema of {} bytes cannot go into slot {}",
                                    reference.bytes.size(), reference.slot));
  }
  std::shared_ptr<const std::string>& known = slots_[reference.slot];
  if (!reference.bytes.empty()) known = std::make_shared<const std::string>(reference.bytes);
  if (!known) throw ProtocolError(fmt::format("schema slot {} is empty", reference.slot));
  return known;
}

}  // namespace oxcart::rpc
