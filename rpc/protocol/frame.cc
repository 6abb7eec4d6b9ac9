#include "protocol/frame.h"

#include "os/memory.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kMaxTextBytes = kMaxContentBytes / 4;

// Moves `at` back to the start of its UTF-8 character, which is at most three bytes away.
std::size_t character_start(std::string_view text, std::size_t at) {
  for (int step = 0; step < 3 && (text[at] & 0xc0) == 0x80; ++step) --at;
  return at;
}

// Keeps both ends of a text that is too long: a traceback says most at its end.
void put_text(std::string& out, std::string_view text) {
  constexpr std::string_view kGap = " [...] ";
  std::string shortened;
  if (text.size() > kMaxTextBytes) {
    shortened.append(text.substr(0, character_start(text, kMaxTextBytes / 2))).append(kGap);
    text = shortened.append(text.substr(character_start(text, text.size() - kMaxTextBytes / 2)));
  }
  out.append(bytes_of(static_cast<std::uint32_t>(text.size()))).append(text);
}

}  // namespace

std::uint64_t OutgoingMessage::content_bytes() const {
  std::uint64_t total = schema.size() + body.size();
  for (const OutgoingBlock& block : blocks) {
    total += sizeof(BlockEntry) + (block.placement ? 0 : block.bytes.size());
  }
  return total;
}

void OutgoingMessage::keep() {
  if (copy) return;
  copy = allocate_block(schema.size() + body.size()).data;
  schema = {copy.get(), schema.copy(copy.get(), schema.size())};
  body = {copy.get() + schema.size(), body.copy(copy.get() + schema.size(), body.size())};
}

void throw_malformed_record(std::string_view why) {
  throw ProtocolError("malformed record: " + std::string(why));
}

std::string encode_error(const Error& error) {
  std::string body{static_cast<char>(error.kind()), static_cast<char>(error.may_have_run())};
  put_text(body, error.what());
  put_text(body, error.type_name());
  put_text(body, error.traceback());
  return body;
}

Error decode_error(std::string_view body) {
  RecordReader in(body);
  const auto kind = in.take<ErrorKind>();
  const bool may_have_run = in.take<std::uint8_t>() != 0;
  const std::string message = in.take_text<std::uint32_t>();
  std::string type_name = in.take_text<std::uint32_t>();
  std::string traceback = in.take_text<std::uint32_t>();
  if (kind == ErrorKind::kRemote) {
    return Error::remote(std::move(type_name), message, std::move(traceback));
  }
  // A later release may add kinds.
  return {kind <= ErrorKind::kMoved ? kind : ErrorKind::kOther, message, may_have_run};
}

}  // namespace oxcart::rpc
