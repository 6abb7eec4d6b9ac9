#include "protocol/notice.h"

#include <stdexcept>

#include "protocol/frame.h"
#include "protocol/names.h"

namespace oxcart::rpc {

std::string Notice::encode() const {
  std::string body{static_cast<char>(kind), static_cast<char>(name.size())};
  body.append(name).push_back(static_cast<char>(addresses.size()));
  for (const Address& address : addresses) {
    const std::string text = address.to_string();
    body.append(bytes_of(static_cast<std::uint16_t>(text.size()))).append(text);
  }
  return body;
}

Notice Notice::decode(std::string_view body) {
  RecordReader in(body);
  Notice notice{in.take<Kind>()};
  // Only these have fields that mean anything.
  if (notice.kind < Kind::kListening || notice.kind > Kind::kGone) return notice;
  notice.name = in.take_text<std::uint8_t>();
  const auto count = in.take<std::uint8_t>();
  if (count > kMaxAddresses) throw ProtocolError("a notice has too many addresses");
  try {
    if (notice.kind >= Kind::kFound) check_peer_name(notice.name);
    if (notice.kind != Kind::kListening) check_pattern(notice.name);
    for (int i = 0; i < count; ++i) {
      notice.addresses.push_back(Address::parse(in.take_text<std::uint16_t>()));
    }
  } catch (const std::invalid_argument& error) {
    throw ProtocolError(error.what());
  }
  return notice;
}

}  // namespace oxcart::rpc
