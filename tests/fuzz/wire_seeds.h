#pragma once

#include <string>
#include <utility>
#include <vector>

#include "protocol/discovery.h"
#include "protocol/link_protocol.h"
#include "support.h"
#include "wire_script.h"

// Sound scripts for the wire target, from which the fuzzer's mutations start.

namespace oxcart::fuzz::seeding {

using rpc::FrameHeader;
using rpc::FrameKind;
using rpc::Handshake;
using rpc::Notice;

inline std::string step(Action action, std::initializer_list<std::uint8_t> arguments = {}) {
  return static_cast<char>(action) + std::string(arguments.begin(), arguments.end()) +
         std::string(kEndOfStep);
}

inline std::string arrive(std::string_view bytes) {
  return std::string{kBytes, 0}.append(bytes).append(kEndOfStep);
}

inline std::string frame(FrameHeader header, std::string_view rest = {}) {
  return arrive(std::string(bytes_of(header)).append(rest));
}

// The other end's frames, a step for each write.
class Recorder final : public rpc::ByteSink {
 public:
  Recorder() { writer.attach(*this, 0, {}); }

  void send(FrameKind kind, rpc::CallId call, rpc::OutgoingMessage message) {
    writer.send({{.kind = kind, .call = call}, "f"}, message, false, {});
  }
  std::string take() { return std::exchange(script_, {}); }

  std::size_t write(std::span<const std::string_view> pieces) override {
    std::string bytes;
    for (const std::string_view piece : pieces) bytes += piece;
    script_ += arrive(bytes);
    return bytes.size();
  }
  bool defer() override { return false; }
  void on_flushed(Backlog) override {}

  rpc::FrameWriter writer{true};

 private:
  std::string script_;
};

inline std::string handshake_seed(std::uint8_t options, std::uint64_t instance,
                                  rpc::ResumePoint resume_point) {
  const bool listens = (options & 1) != 0;
  Handshake other(listens ? Handshake::Role::kListener : Handshake::Role::kDialler,
                  {"them", instance, kAllFeatures}, (options & 2) != 0);
  std::string script = step(kHandshake, {options});
  if (options == 3) script += arrive(other.challenge());
  script += arrive(other.greet());
  // Having read no hello, it takes itself for the follower, which numbers nothing.
  std::string accept = other.accept(resume_point, false);
  accept.at(9) = static_cast<char>(resume_point.stream + 1);
  return script + arrive(accept);
}

inline std::vector<std::string> seeds() {
  Recorder other;
  const std::string opening = other.take();
  other.send(FrameKind::kRequest, 1, {"S", "body", {{"block", nullptr, nullptr}}});
  other.send(FrameKind::kRequest, 2, {"S", "again"});
  other.writer.send_now(FrameKind::kCancel, 2);
  const std::string requests = other.take() + step(kAnswer, {0, 1, 2, 3}) + step(kAnswer, {1});
  const std::string error = rpc::encode_error(rpc::Error::remote("T", "m", "tb"));
  other.writer.set_received(100);
  other.send(FrameKind::kReply, 1, {"R", "result"});
  other.send(FrameKind::kError, 2, {{}, error});
  const std::string calls = step(kCall, {0, 1, 2}) + step(kCall, {3, 1, 2, 3});
  const std::string answers = other.take();
  other.send(FrameKind::kRequest, 3,
             {{}, {}, {{"placed", nullptr, std::make_shared<rpc::Placement>(128)}}});
  const std::string placed = other.take();
  for (int kind = 1; kind <= 6; ++kind) {
    const Notice notice{static_cast<Notice::Kind>(kind),
                        kind == 1   ? ""
                        : kind <= 3 ? "t[g-i]?r*"
                                    : "w1",
                        {rpc::Address::parse("[::]:7"), rpc::Address::parse("unix:///a")}};
    other.writer.send_now(FrameKind::kNotice, 0, notice.encode());
  }
  const std::string notices = other.take();
  other.writer.finish_now("why");
  const std::string goodbye = other.take();

  // The writer cuts up only messages that are too long for a seed.
  const std::string piece = frame({.kind = FrameKind::kPiece, .slot = 1, .body_bytes = 2}, "ab");
  const auto head = [](FrameKind kind) {
    return frame({.kind = kind, .name_bytes = 1, .slot = 1, .body_bytes = 4, .call = 1}, "f");
  };
  const std::string resume = step(kCut) + step(kTick, {50}) + step(kLink, {0, 3});
  const std::string up = step(kLink) + opening;
  const auto about = [](FrameKind kind, std::uint64_t bytes = 0) {
    return frame({.kind = kind, .name_bytes = 1, .call = bytes}, "f");
  };
  const std::string listing =
      frame({.kind = FrameKind::kFunctions, .body_bytes = 4, .call = 1, .load = 1}, "\1f\1g");
  const std::string up_with_grants = step(kLink, {8}) + listing + opening;
  const std::string long_call = step(kCall, {5, 0, 255, 200});
  const std::string up_with_modes = step(kLink, {16}) + opening;
  const auto request = [](rpc::CallId call, std::uint32_t mode) {
    return frame({.kind = FrameKind::kRequest, .name_bytes = 1, .call = call, .load = mode}, "f");
  };
  const std::string items_read =
      frame({.kind = FrameKind::kItemsRead, .ack = 4000, .call = 1, .load = 8192});
  const std::string item = frame({.kind = FrameKind::kItem, .body_bytes = 1, .call = 1}, "i");
  // Four of these fill a window, and take no room in a script.
  const std::string placed_item = frame({.kind = FrameKind::kItem, .block_count = 1, .call = 1},
                                        bytes_of(rpc::BlockEntry{rpc::kMaxContentBytes, 128}));
  std::vector<std::string> scripts{
      up_with_modes + request(1, 1) + request(2, 2) + request(3, 3) + step(kItem, {0, 200}) +
          items_read + resume + items_read + step(kItem, {0, 9, 1, 255, 200}) + step(kAnswer) +
          items_read,
      up_with_modes + step(kCall, {9}) + step(kCall, {16}) + item + step(kRead) +
          head(FrameKind::kLongItem) + piece + resume + piece + step(kRead, {0, 1}) +
          step(kTick, {50}) + item + frame({.kind = FrameKind::kReply, .call = 1}) + step(kCut) +
          step(kCall, {24}) + step(kLink, {17}) + opening,
      step(kLink, {20}) + opening + step(kCall, {8}) + placed_item + placed_item + placed_item +
          placed_item + step(kRead) + placed_item,
      up_with_grants + about(FrameKind::kAsk, 200'000) + about(FrameKind::kAsk, 260'000) +
          about(FrameKind::kAsk, 260'000) + about(FrameKind::kAsk, 260'000) + requests +
          about(FrameKind::kAsk) + resume + about(FrameKind::kRelease, 200'000) + step(kClose) +
          about(FrameKind::kAsk),
      up_with_grants + step(kRoom, {0, 9}) + long_call + calls + about(FrameKind::kRecall) +
          about(FrameKind::kGrant, 300'000) + listing + about(FrameKind::kRecall) +
          step(kCancel, {1}) + step(kRoom) + answers,
      up + calls + requests + resume + answers + notices + goodbye,
      up + notices + step(kTick, {200}) + step(kTick, {200}),
      up + head(FrameKind::kLongRequest) + piece + resume + piece + step(kAnswer, {0, 0, 255, 200}),
      up + calls + head(FrameKind::kLongReply) + piece + piece + step(kClose),
      up + head(FrameKind::kLongRequest) + piece + frame({.kind = FrameKind::kAbort, .slot = 1}),
      up + step(kRoom, {0, 9}) + step(kCall, {0, 0, 255, 200}) + calls + step(kCancel, {1}) +
          step(kRoom),
      calls + step(kLink, {4}) + opening + placed + answers + step(kCut),
      step(kHandshake, {1}) + arrive(Handshake::refuse("no"))};
  for (std::uint8_t options = 0; options < 4; ++options) {
    for (const std::uint64_t instance : {kOwnInstance - 1, kOwnInstance + 1}) {
      scripts.push_back(handshake_seed(options, instance, {}).append(opening).append(calls));
      scripts.back().append(handshake_seed(options, instance, {1, 56})).append(requests);
    }
  }
  for (std::string& script : scripts) script.insert(0, 1, '\3');
  return scripts;
}

}  // namespace oxcart::fuzz::seeding
