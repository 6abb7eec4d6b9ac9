#include "protocol/handshake.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "protocol/frame.h"
#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

constexpr std::array<char, 4> kMagic{'O', 'X', 'C', 'T'};
constexpr std::size_t kMaxRecordBytes = 1024;

enum class RecordKind : std::uint16_t { kHello = 1, kAccept = 2, kRefuse = 3, kChallenge = 4 };

struct RecordHeader {
  std::array<char, 4> magic;
  RecordKind kind;
  std::uint16_t content_bytes;
};

std::string record(RecordKind kind, std::string_view content) {
  const RecordHeader header{kMagic, kind, static_cast<std::uint16_t>(content.size())};
  return std::string(bytes_of(header)).append(content);
}

template <typename... Fields>
std::string pack(const Fields&... fields) {
  return (std::string(bytes_of(fields)) + ...);
}

}  // namespace

Handshake::Handshake(Role role, Hello own, bool has_token)
    : role_(role),
      step_(role == Role::kDialler ? Step::kRead
            : has_token            ? Step::kChallenge
                                   : Step::kGreet),
      awaits_tls_(has_token),
      own_(std::move(own)) {}

std::string Handshake::challenge() {
  step_ = Step::kSecure;
  return record(RecordKind::kChallenge, {});
}

void Handshake::on_secured() {
  awaits_tls_ = false;
  step_ = role_ == Role::kListener ? Step::kGreet : Step::kRead;
}

std::string Handshake::greet() {
  step_ = role_ == Role::kListener ? Step::kRead : step_after_hellos();
  const Limits& limits = own_.limits;
  return record(RecordKind::kHello,
                pack(own_.oldest_version, own_.newest_version, own_.features, own_.instance,
                     limits.max_message_bytes, limits.max_queued_bytes, limits.max_shared_bytes,
                     limits.dead_after.count(), static_cast<std::uint8_t>(own_.name.size())) +
                    own_.name);
}

std::size_t Handshake::wanted() const {
  if (input_.size() < sizeof(RecordHeader)) return sizeof(RecordHeader) - input_.size();
  RecordReader in(input_);
  const auto header = in.take<RecordHeader>();
  return header.content_bytes - in.left();
}

void Handshake::feed(std::string_view bytes) {
  input_ += bytes;
  if (input_.size() < sizeof(RecordHeader)) return;
  RecordReader in(input_);
  const auto header = in.take<RecordHeader>();
  const std::string_view content = in.take_bytes(in.left());
  if (header.magic != kMagic || header.content_bytes > kMaxRecordBytes) {
    throw ProtocolError("the other end is not an Oxcart peer");
  }
  if (content.size() < header.content_bytes) return;

  const bool greeted = !theirs_.name.empty();
  if (header.kind == RecordKind::kChallenge && !greeted && role_ == Role::kDialler) {
    if (!awaits_tls_) throw AuthFailed("it needs a token, and this peer has none");
    step_ = Step::kSecure;
  } else if (awaits_tls_) {
    throw AuthFailed("it has no token, and this peer needs one");
  } else if (header.kind == RecordKind::kRefuse) {
    if (!greeted) throw AuthFailed("refused: " + printable(content));
    throw Refused("refused: " + printable(content));
  } else if (header.kind == RecordKind::kHello && !greeted) {
    on_hello(content);
  } else if (header.kind == RecordKind::kAccept && greeted) {
    on_accept(content);
  } else {
    throw ProtocolError(
        fmt::format("handshake record {} is out of place", static_cast<int>(header.kind)));
  }
  input_.clear();
}

// Later versions may append fields, so bytes after the name are allowed.
void Handshake::on_hello(std::string_view content) {
  RecordReader in(content);
  Hello hello;
  hello.oldest_version = in.take<std::uint16_t>();
  hello.newest_version = in.take<std::uint16_t>();
  if (hello.oldest_version > own_.newest_version || hello.newest_version < own_.oldest_version) {
    throw ProtocolError(fmt::format(
        "no common protocol version: the other end speaks {} to {}, and this one {} to {}",
        hello.oldest_version, hello.newest_version, own_.oldest_version, own_.newest_version));
  }
  hello.features = in.take<std::uint32_t>();
  hello.instance = in.take<std::uint64_t>();
  hello.limits.max_message_bytes = in.take<std::uint64_t>();
  hello.limits.max_queued_bytes = in.take<std::uint64_t>();
  hello.limits.max_shared_bytes = in.take<std::uint64_t>();
  hello.limits.dead_after = Duration(in.take<Duration::rep>());
  if (hello.limits.dead_after < Limits::kShortestDeadAfter) {
    throw ProtocolError("a hello's dead_after is too short");
  }
  hello.name = in.take_text<std::uint8_t>();
  try {
    check_peer_name(hello.name);
  } catch (const std::invalid_argument& error) {
    throw ProtocolError(error.what());
  }
  theirs_ = std::move(hello);
  step_ = role_ == Role::kDialler ? Step::kGreet : step_after_hellos();
}

void Handshake::on_accept(std::string_view content) {
  RecordReader in(content);
  they_sent_segment_ = in.take<std::uint8_t>() != 0;
  const auto attempt = in.take<std::uint64_t>();
  if (attempt == 0 || (leads() && attempt != attempt_)) {
    throw ProtocolError("an accept has the wrong number");
  }
  attempt_ = attempt;
  their_resume_point_ = in.take<ResumePoint>();
  step_ = leads() ? Step::kDone : Step::kDecide;
}

Offer Handshake::offer(std::uint64_t attempt) {
  if (!leads()) return {theirs_.instance, attempt_, their_resume_point_};
  attempt_ = attempt;
  return {theirs_.instance, attempt_};
}

std::string Handshake::accept(ResumePoint own, bool with_segment) {
  own_resume_point_ = own;
  step_ = leads() ? Step::kRead : Step::kDone;
  return record(RecordKind::kAccept, pack(static_cast<std::uint8_t>(with_segment), attempt_, own));
}

std::string Handshake::refuse(std::string_view reason) {
  return record(RecordKind::kRefuse, reason.substr(0, kMaxRecordBytes));
}

Agreement Handshake::agreement() const {
  const Limits& a = own_.limits;
  const Limits& b = theirs_.limits;
  Agreement agreement{theirs_.instance,
                      attempt_,
                      {.max_message_bytes = std::min(a.max_message_bytes, b.max_message_bytes),
                       .max_queued_bytes = std::min(a.max_queued_bytes, b.max_queued_bytes),
                       .max_shared_bytes = std::min(a.max_shared_bytes, b.max_shared_bytes),
                       .dead_after = std::min(a.dead_after, b.dead_after)}};
  agreement.features = own_.features & theirs_.features;
  if (own_resume_point_.stream != 0 && own_resume_point_.stream == their_resume_point_.stream) {
    agreement.resumes = their_resume_point_;
  }
  return agreement;
}

}  // namespace oxcart::rpc
