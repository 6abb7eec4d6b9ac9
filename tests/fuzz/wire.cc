// The handshake and the frame decoder, with a `LinkProtocol`, a budget and discovery behind them.
// An input is a script: bytes from the other end, between the things that this end and its network
// do.

#include <array>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "link/call_state.h"
#include "protocol/discovery.h"
#include "protocol/link_protocol.h"
#include "support.h"
#include "wire_script.h"
#include "wire_seeds.h"

// Its header comes with clang's runtime, which clang-tidy lacks.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*,
                                                                  std::size_t),
                                                         void (*)(const volatile void*));

namespace oxcart::fuzz {
namespace {

using namespace std::chrono_literals;
using rpc::FrameKind;
using rpc::Handshake;
using rpc::Notice;
using State = rpc::LinkProtocol::State;

constexpr int kMostSteps = 64;
constexpr rpc::TimePoint kStart{1h};
constexpr std::size_t kMaxContent = rpc::kMaxContentBytes;

// The largest allocation that the other end's bytes may cause. It is 0 while they cause none.
thread_local std::size_t most_allocated = 0;

class AllocationCap {
 public:
  explicit AllocationCap(std::size_t bytes) { most_allocated = bytes; }
  AllocationCap(const AllocationCap&) = delete;
  AllocationCap& operator=(const AllocationCap&) = delete;
  ~AllocationCap() { most_allocated = 0; }
};

// Mostly small, and now and then long enough to go in pieces.
std::string_view take_filler(Input& in) {
  static const std::string bytes(kMaxContent + 256, 'x');
  const std::uint8_t size = in.byte();
  return std::string_view(bytes).substr(0, size < 250 ? size * 4 : kMaxContent + in.byte() - 128);
}

// Takes a `LinkProtocol`'s output, which must be well formed whatever its input was.
class Wire final : public rpc::ByteSink {
 public:
  void restart() {
    decoder_.emplace(~std::uint64_t{0}, nullptr);
    position_ = 0;
  }
  void rewind(std::uint64_t position) { position_ = position; }
  std::uint64_t position() const { return position_; }

  std::size_t write(std::span<const std::string_view> pieces) override {
    const std::size_t before = room;
    for (const std::string_view piece : pieces) read(piece.substr(0, room));
    return before - room;
  }
  bool defer() override { return defers; }
  void on_flushed(Backlog) override {}

  std::size_t room = ~std::size_t{0};
  bool defers = false;

 private:
  void read(std::string_view bytes) try {
    room -= bytes.size();
    const std::uint64_t repeated = decoder_->position() - position_;
    position_ += bytes.size();
    for (bytes.remove_prefix(std::min(repeated, bytes.size())); !bytes.empty();) {
      const std::size_t count = bytes.copy(decoder_->room().data(), decoder_->room().size());
      bytes.remove_prefix(count);
      const std::optional<rpc::Frame> frame = decoder_->advance(count);
      if (frame && (frame->header.kind == FrameKind::kLongRequest ||
                    frame->header.kind == FrameKind::kLongReply ||
                    frame->header.kind == FrameKind::kLongItem)) {
        decoder_->open_transfer(*frame, ~std::uint64_t{0});
      }
    }
  } catch (const rpc::ProtocolError& error) {
    require(false, error.what());
  }

  std::optional<rpc::FrameDecoder> decoder_;
  std::uint64_t position_ = 0;
};

rpc::Block adopt(const rpc::BlockEntry& entry) {
  if (entry.arena_offset % 64 != 0) throw rpc::ProtocolError("a block lies outside the arena");
  return {nullptr, entry.size};
}

struct Call : rpc::CallState {
  rpc::CallMode mode = rpc::CallMode::kCall;
  std::uint64_t life = 0;
  std::uint64_t items = 0;
  std::uint32_t unread = 0;  // The cost of the items that have not been reported as read.
};

class Peer {
 public:
  explicit Peer(std::uint8_t options)
      : limits_{.max_message_bytes = (options & 1) != 0 ? kMaxContent + 4096 : 2048,
                .max_queued_bytes = (options & 2) != 0 ? 1U << 20 : 4096,
                .dead_after = 1s,
                .max_total_queued_bytes = (options & 8) != 0 ? 4096 : 1U << 20},
        host_((options & 4) != 0 ? "192.0.2.1" : ""),
        protocol_("them", limits_),
        budget_(limits_.max_total_queued_bytes) {
    functions_.add(std::array{rpc::ListedFunction{"f"}, rpc::ListedFunction{"g", 2}});
    discovery_.announce(rpc::Address::parse("0.0.0.0:1"));
    discovery_.want({"w*", "x"});
    discovery_.on_linked("third", "192.0.2.3");
    discovery_.on_notice("third", {Notice::Kind::kSeek, "*"});
  }

  void step(Input in) {
    const std::uint8_t action = in.byte();
    try {
      act(static_cast<Action>(action % kActions), in);
    } catch (const rpc::Refused&) {
      drop_handshake();
    } catch (const rpc::ProtocolError& error) {
      if (!handshake_) protocol_.end(error.what(), effects_);
      drop_handshake();
    }
    settle();
  }

  void finish() {
    drop_handshake();
    protocol_.end("the script is over", effects_);
    protocol_.outgoing().fail_all({rpc::ErrorKind::kCancelled, "the script is over"}, effects_);
    settle();
    for (const auto& call : calls_) require(call->done(), "every call ends");
    for (const Held& held : held_) require(held.abandoned, "requests go with their stream");
    require(protocol_.is_idle(), "nothing outlasts the stream and its calls");
    require(budget_.granted() == 0 && budget_.waiting() == 0, "grants go with their stream");
  }

 private:
  struct Held {
    std::atomic<bool> abandoned{false};
    rpc::LinkProtocol::RequestId ticket;
    std::shared_ptr<const rpc::Flow> items;
  };

  void act(Action action, Input& in) {
    switch (action) {
      case kBytes: {
        const std::uint8_t size = in.byte();
        return feed(in.rest(), size == 0 ? ~std::size_t{0} : size);
      }
      case kFiller:
        return feed(take_filler(in), ~std::size_t{0});
      case kHandshake:
        return start_handshake(in.byte());
      case kLink:
        return link(in);
      case kCut:
        drop_handshake();
        protocol_.cut("the script cut it", now_, effects_);
        return protocol_.on_redial(static_cast<rpc::FailureDetector::Redial>(in.byte() % 3));
      case kCall:
        return call(in);
      case kCancel:
        return protocol_.outgoing().cancel(in.byte(), now_, effects_);
      case kAnswer:
        return answer(in);
      case kItem:
        return send_items(in);
      case kRead:
        return read_items(in);
      case kTick:
        return tick(in.byte() * 4ms);
      case kRoom:
        wire_.defers = in.byte() % 2 != 0;
        wire_.room = in.empty() ? ~std::size_t{0} : take_filler(in).size();
        return protocol_.flush(now_);
      case kClose:
      case kActions:
        drop_handshake();
        is_closed_ = true;
        return protocol_.say_goodbye({rpc::ErrorKind::kOther, "closed"}, now_, effects_);
    }
  }

  void feed(std::string_view bytes, std::size_t read_size) {
    while (!bytes.empty() && (handshake_ || is_attached())) {
      const std::string_view some = bytes.substr(0, read_size);
      bytes.remove_prefix(handshake_ ? feed_handshake(some) : feed_decoder(some));
    }
  }

  void start_handshake(std::uint8_t options) {
    drop_handshake();
    if (is_closed_) return;
    needs_tls_ = (options & 2) != 0;
    handshake_.emplace((options & 1) != 0 ? Handshake::Role::kDialler : Handshake::Role::kListener,
                       rpc::Hello{"own", kOwnInstance, kAllFeatures, limits_}, needs_tls_);
    advance_handshake();
  }

  std::size_t feed_handshake(std::string_view bytes) {
    require(handshake_->wanted() > 0 && handshake_->wanted() <= 1024, "a record is bounded");
    bytes = bytes.substr(0, handshake_->wanted());
    {
      const AllocationCap cap(16 << 10);
      handshake_->feed(bytes);
    }
    require(!needs_tls_ || handshake_->theirs().name.empty(), "nothing is decoded before TLS");
    advance_handshake();
    return bytes.size();
  }

  void advance_handshake() {
    using Step = Handshake::Step;
    for (Step step; (step = handshake_->step()) != Step::kRead;) {
      if (step == Step::kChallenge) {
        handshake_->challenge();
      } else if (step == Step::kSecure) {
        require(std::exchange(needs_tls_, false), "TLS starts once, and only with a token");
        handshake_->on_secured();
      } else if (step == Step::kGreet) {
        require(!needs_tls_, "nothing is said before TLS");
        handshake_->greet();
      } else if (step == Step::kDecide) {
        handshake_->accept(accept(handshake_->offer(++last_attempt_)), false);
      } else {
        const rpc::Agreement agreement = handshake_->agreement();
        attach(agreement, handshake_->they_sent_segment() && !agreement.resumes);
        return drop_handshake();
      }
    }
  }

  void drop_handshake() {
    handshake_.reset();
    protocol_.forgo(std::exchange(claim_, 0));
  }

  // A sound handshake in one step, so that most of the mutations fall on frames.
  void link(Input& in) {
    drop_handshake();
    if (is_closed_) return;
    const std::uint8_t options = in.byte();
    rpc::Agreement agreement{kOwnInstance + 1 + options % 2, ++last_attempt_, limits_};
    if ((options & 8) != 0) agreement.features |= rpc::kFeatureGrants;
    if ((options & 16) != 0) agreement.features |= rpc::kFeatureStreams;
    const rpc::ResumePoint own = accept({agreement.instance, agreement.attempt});
    if (own.stream != 0 && (options & 2) == 0) {
      agreement.resumes = {own.stream, wire_.position() - in.byte()};
    }
    attach(agreement, (options & 4) != 0 && !agreement.resumes);
  }

  rpc::ResumePoint accept(const rpc::Offer& offer) {
    const rpc::ResumePoint resume_point = protocol_.accept(offer, now_, effects_);
    claim_ = offer.attempt;
    return resume_point;
  }

  void attach(const rpc::Agreement& agreement, bool has_arena) {
    if (agreement.resumes) {
      wire_.rewind(agreement.resumes->position);
    } else {
      wire_.restart();
    }
    decoder_ = protocol_.attach(wire_, agreement, has_arena ? adopt : rpc::Adopt(), now_, effects_,
                                functions_.all());
    if (!agreement.resumes) discovery_.on_linked("them", host_);
  }

  bool is_attached() const {
    return protocol_.state() != State::kDown && protocol_.state() != State::kCut;
  }

  std::size_t feed_decoder(std::string_view bytes) {
    const std::span<char> room = decoder_->room();
    require(!room.empty(), "the decoder always has room");
    const std::size_t count = bytes.copy(room.data(), room.size());
    // The table of blocks takes more memory than wire, and its vector doubles.
    std::optional<AllocationCap> cap(kMaxContent + 1024 + 3 * limits_.max_message_bytes);
    std::optional<rpc::Frame> frame = decoder_->advance(count);
    if (!frame) {
      protocol_.on_heard(now_);
    } else if (frame->header.kind == FrameKind::kRequest) {
      receive_request(*frame);
    } else {
      if (frame->header.kind == FrameKind::kGoodbye) cap.reset();  // Its text is escaped.
      protocol_.receive(*frame, now_, effects_);
      if (std::exchange(effects_.is_for_budget, false)) tell_budget(*frame);
      if (rpc::CallState* const call = std::exchange(effects_.item_for, nullptr)) {
        receive_item(static_cast<Call&>(*call), frame->message);
      }
    }
    return count;
  }

  static void receive_item(Call& call, const rpc::Message& item) {
    require(call.mode == rpc::CallMode::kStream && !call.done(), "an item is for a running stream");
    require(call.unread < rpc::kItemWindow, "an item is within the window");
    call.unread += rpc::item_cost(rpc::message_bytes(item));
    ++call.items;
  }

  void read_items(Input& in) {
    if (calls_.empty()) return;
    Call& call = *calls_[in.byte() % calls_.size()];
    if (call.mode != rpc::CallMode::kStream) return;
    if (call.unread > 0) protocol_.outgoing().on_items_read(call.id, std::exchange(call.unread, 0));
    if (in.byte() % 2 != 0) protocol_.outgoing().await_item(call.id, call.items, now_ + 100ms);
  }

  void send_items(Input& in) {
    if (held_.empty()) return;
    const Held& held = *std::next(held_.begin(), in.byte() % std::ssize(held_));
    if (!held.items) return;
    int left = in.byte();
    for (const rpc::OutgoingMessage item = take_message(in); left > 0 && !held.items->is_paused();
         --left) {
      rpc::OutgoingMessage copy = item;
      protocol_.send_item(held.ticket, copy, now_);
    }
  }

  void tell_budget(const rpc::Frame& frame) {
    follow_stream();
    const std::uint64_t bytes = frame.header.call;
    if (frame.header.kind == FrameKind::kRelease) {
      budget_.release({this, stream_}, frame.name, bytes);
    } else {
      const std::uint32_t min_calls = functions_.find(frame.name).min_calls;
      budget_.ask({this, stream_}, frame.name, {bytes, frame.header.priority, min_calls});
    }
    for (const rpc::Budget::Command& command : budget_.take_commands())
      protocol_.carry_out(command);
  }

  void follow_stream() {
    if (stream_ != protocol_.stream())
      budget_.forget({this, std::exchange(stream_, protocol_.stream())});
  }

  void receive_request(rpc::Frame& frame) {
    std::list<Held> held(1);
    const auto arrival = protocol_.receive_request(frame, held.front().abandoned, now_, effects_);
    if (!arrival) return;
    require(rpc::message_bytes(frame.message) <= protocol_.limits().max_message_bytes ||
                frame.schema.empty(),
            "a request is within the limit");
    require(arrival->deadline >= kStart, "a deadline does not wrap");
    require((arrival->mode == rpc::CallMode::kStream) == (arrival->items != nullptr),
            "a stream has a flow of items, and no other call does");
    held.front().ticket = arrival->request;
    held.front().items = arrival->items;
    for (const Held& other : held_) {
      require(other.ticket.stream != arrival->request.stream ||
                  other.ticket.call != arrival->request.call,
              "an unanswered call does not come twice");
    }
    held_.splice(held_.end(), held);
  }

  static rpc::OutgoingMessage take_message(Input& in) {
    rpc::OutgoingMessage message{std::string_view("schema").substr(0, in.byte() % 7),
                                 take_filler(in)};
    if (!in.empty()) message.blocks.push_back({take_filler(in), nullptr, nullptr});
    return message;
  }

  void call(Input& in) {
    if (is_closed_) return;
    const std::uint8_t options = in.byte();
    const auto mode = static_cast<rpc::CallMode>(options / 8 % 4);
    if (mode == rpc::CallMode::kInSession && protocol_.life() == 0) return;
    rpc::OutgoingMessage message = take_message(in);
    const rpc::CallTerms terms{(options & 1) != 0 ? "f" : "g",
                               message.content_bytes(),
                               (options & 2) != 0 ? now_ + 100ms : rpc::kNever,
                               options / 64,
                               now_,
                               mode};
    if (terms.bytes > protocol_.limits().max_message_bytes) return;
    const auto call = std::make_shared<Call>();
    call->mode = mode;
    call->life = protocol_.life();
    rpc::OutgoingCalls::WaiterId turn = 0;
    std::optional<rpc::CallId> id;
    try {
      id = protocol_.outgoing().begin(terms, call, turn);
    } catch (const rpc::Error& error) {
      require(error.kind() == rpc::ErrorKind::kEncode, "only its size keeps a call out");
      return;
    }
    if (!id && (options & 4) != 0) {
      protocol_.outgoing().stop_expecting_grant(terms);
      id = protocol_.outgoing().begin(terms, call, turn);
    }
    if (turn != 0) protocol_.outgoing().leave(terms, turn);
    if (!id) return;
    call->id = *id;
    calls_.push_back(call);
    protocol_.outgoing().send(*id, message, now_, effects_);
  }

  void answer(Input& in) {
    if (held_.empty()) return;
    const std::uint8_t options = in.byte();
    const auto held = std::next(held_.begin(), options / 2 % std::ssize(held_));
    if (options % 2 == 0) {
      rpc::OutgoingMessage message = take_message(in);
      protocol_.reply(held->ticket, message, 0, now_);
    } else {
      protocol_.fail(held->ticket, rpc::Error::remote("T", "m", "tb"), 0, now_);
    }
    held_.erase(held);
  }

  void tick(rpc::Duration pause) {
    now_ += pause;
    require(protocol_.tick(now_, effects_) > now_, "a tick leaves nothing due");
    const auto trouble = [this] { return discovery_.describe_search("w*"); };
    require(protocol_.outgoing().expire(now_, trouble, effects_) > now_, "no call is overdue");
    protocol_.flush(now_);
    protocol_.as_replica("f", now_);
  }

  void settle() {
    for (auto& [call, outcome] : std::exchange(effects_, {}).ended) {
      require(call && !call->done(), "a call ends once");
      std::vector<FutureState::Callback> callbacks;
      call->finish(std::move(outcome), "them", callbacks);
    }
    for (const auto& call : calls_) {
      require(
          call->mode != rpc::CallMode::kInSession || call->done() || call->life == protocol_.life(),
          "a session's call ends with its life");
    }
    follow_stream();
    if (protocol_.stream() == 0) discovery_.on_unlinked("them");
    std::vector<Notice> notices = protocol_.take_notices();
    for (Notice& notice : notices) discovery_.on_notice("them", std::move(notice));
    // Neither may throw: a neighbour's nonsense must not be passed on to another.
    for (const auto& [to, notice] : discovery_.take_notices()) {
      require(Notice::decode(notice.encode()) == notice, "a notice reads back");
      if (to == "them") protocol_.send_notice(notice);
    }
    if (notices.empty()) return;
    for (const auto& [name, address] : discovery_.candidates()) {
      require(rpc::Address::parse(address.to_string()) == address, "a lead reads back");
    }
  }

  const rpc::Limits limits_;
  const std::string host_;
  rpc::TimePoint now_ = kStart;
  Wire wire_;
  std::list<Held> held_;
  rpc::LinkProtocol protocol_;
  rpc::Budget budget_;
  std::uint64_t stream_ = 0;  // That the budget knows of.
  rpc::FunctionList functions_;
  rpc::Discovery discovery_{"own"};
  rpc::Effects effects_;
  std::vector<std::shared_ptr<Call>> calls_;
  std::shared_ptr<rpc::FrameDecoder> decoder_;
  bool is_closed_ = false;

  std::optional<Handshake> handshake_;
  bool needs_tls_ = false;
  std::uint64_t last_attempt_ = 0;
  std::uint64_t claim_ = 0;
};

void run(Input in) {
  Peer peer(in.byte());
  for (int left = kMostSteps; left > 0 && !in.empty(); --left) {
    peer.step(Input(in.take_until(kEndOfStep)));
  }
  peer.finish();
}

}  // namespace
}  // namespace oxcart::fuzz

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  using oxcart::fuzz::most_allocated;
  __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void*, std::size_t size) {
        oxcart::fuzz::require(most_allocated == 0 || size <= most_allocated,
                              "nothing is allocated past a limit");
      },
      [](const volatile void*) {});
  oxcart::fuzz::plant(oxcart::fuzz::seeding::seeds(), *argc, *argv);
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  oxcart::fuzz::run({data, size});
  return 0;
}
