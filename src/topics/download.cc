#include "topics/download.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <exception>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// A relay that sends no piece for this long has failed. A subscriber that links to no relay for
// this long is cut off from them.
constexpr Duration kPieceWithin = 3s;
constexpr Duration kLinkAttemptLasts = 30s;
constexpr Duration kAskAgainAfter = 50ms;
// A file may go just before it is opened, but not so many times in a row.
constexpr int kMostFailedOpens = 20;

// The same for the subscribers that can open each other's files, and that share a network.
std::uint64_t host_key(const PeerContext& peer) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::string host = peer.node->name();
  if (peer.options.shared_memory && !boot.empty()) {
    std::error_code ignored;
    host = fmt::format("{} {} {} {}", boot, geteuid(),
                       std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string(),
                       std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
  }
  return std::hash<std::string>()(host) | 1;
}

}  // namespace

std::string subscriber_service(std::uint64_t member) {
  return fmt::format("subscription {}", member);
}

bool Download::takes(const wire::Notice& notice) const {
  const PeerOptions& options = owner_.peer.options;
  return notice.offer && (notice.offer->features & wire::kTopicPieces) != 0 &&
         notice.offer->size <= options.limits.max_message_bytes &&
         (options.shared_memory || has_token());
}

void Download::start(const wire::Notice& notice, const TopicVersion& known) {
  const std::uint64_t life = notice.version.publisher_id;
  if (life != known_.publisher_id) stop();
  publisher_ = notice.publisher;
  is_first_ = known.publisher_id != life;
  known_ = is_first_ ? TopicVersion{life, notice.version.serial - 1} : known;
  began_ = Clock::now();
  is_active_ = true;
  attempt([this] { ask_for_route(); });
}

// Asking again shows the publisher that this member lives, and lets it name a better source.
bool Download::tick() {
  attempt([this] {
    if (owner_.peer.node->link(publisher_)) return ask_for_route();
    if (reader_ && relay_ != 0) return;
    throw rpc::Error(rpc::ErrorKind::kPeerLost, fmt::format("'{}' was lost", publisher_));
  });
  return is_active_;
}

void Download::stop() {
  end_calls();
  if (const auto call = std::exchange(membership_, std::nullopt)) call->cancel();
  if (const auto reader = std::exchange(link_attempt_, std::nullopt)) reader->close();
  partial_ = {};
  offset_ = 0;
}

void Download::attempt(const std::function<void()>& step) {
  try {
    if (is_active_) step();
  } catch (const std::exception&) {
    stop();
    events_.on_error(BackgroundError::current());
  }
}

void Download::ask_for_route(std::uint64_t failed_relay) {
  const auto submit = [this](const auto& request) {
    return owner_.peer.submit(publisher_, wire::kTopicService, request, Duration::max());
  };
  if (!membership_ || membership_->done()) {
    membership_ = submit(wire::Join{owner_.topic, owner_.member, host_key(owner_.peer)});
  }
  const bool is_linked = owner_.peer.node->link(relay_peer_).has_value();
  if (is_linked) unlinked_since_.reset();
  if (unlinked_since_ && Clock::now() >= *unlinked_since_ + kPieceWithin) {
    owner_.peer.log(rpc::LogLevel::kInfo, "no relay of the topic {:?} can be reached",
                    owner_.topic);
    is_cut_off_ = true;
    unlinked_since_.reset();
    close_reader();
  }
  route_ = submit(wire::Route{owner_.topic, owner_.member, known_, Clock::now() - began_,
                              failed_relay, offset_, is_cut_off_, failed_relay != 0 && !is_linked});
  // An earlier call's answer counts too, or none would on a link whose round trip outlasts a tick.
  when_done(*route_, owner_.executor, [this, round = round_](const rpc::Future& call) {
    if (round != round_ || (call.error() != nullptr && route_ != call)) return;
    attempt([&] { on_route(call); });
  });
}

void Download::ask_after(Duration pause) {
  owner_.executor.post_at(Clock::now() + pause, [this] { attempt([this] { ask_for_route(); }); });
}

void Download::on_route(const rpc::Future& call) {
  if (call.error() != nullptr && reader_) return;  // The value may still come.
  auto source = wire::read_reply<wire::Source>(call.reply());
  if (source.kind == wire::Source::kOwnHost) return open_on_own_host(source);
  if (source.kind == wire::Source::kRelay) {
    // Only a token makes other subscribers as trustworthy as the publisher, and a new port safe.
    if (!has_token()) throw_malformed("a peer with no token was sent to a relay");
    if (owner_.peer.node->link(source.peer)) is_cut_off_ = false;
    if (is_cut_off_) try_to_link(std::exchange(source, {}));
  }
  if (!reader_ || source.member != relay_) read_from(source);
}

// A call makes the peer seek a link. This one names no publisher, so the relay sends nothing.
void Download::try_to_link(const wire::Source& relay) {
  if (link_attempt_ && !link_attempt_->call().done()) return;
  link_attempt_ = ask_for_pieces(relay, {owner_.topic, {}}, kLinkAttemptLasts);
  link_attempt_->on_ready([] {});  // That starts its timeout.
}

// Another subscriber gave the version and the place, so the file's name must bear it out.
void Download::open_on_own_host(const wire::Source& source) {
  const TopicVersion version{known_.publisher_id, source.version.serial, source.version.number};
  auto snapshot = Snapshot::open_own(source.locator, label(version));
  if (snapshot && snapshot->bytes().size() <= owner_.peer.options.limits.max_message_bytes) {
    failed_opens_ = 0;
    owner_.meter.add(owner_.topic, &TopicStats::mapped);
    return finish({version, std::move(snapshot)});
  }
  if (failed_opens_ < kMostFailedOpens) {
    ++failed_opens_;
    return ask_after(kAskAgainAfter);
  }
  stop();
  events_.on_inaccessible();
}

void Download::read_from(const wire::Source& source) {
  close_reader();
  relay_ = source.member;
  relay_peer_ = source.peer;
  if (relay_ == 0 || owner_.peer.node->link(relay_peer_)) {
    unlinked_since_.reset();
  } else if (!unlinked_since_) {
    unlinked_since_ = Clock::now();
    ask_after(kPieceWithin);
  }
  try_source([&] {
    // If the relay does not listen, the publisher asks it to dial this peer.
    if (unlinked_since_) owner_.peer.listen_towards(publisher_);
    reader_ = ask_for_pieces(
        source, {owner_.topic, known_to_source(), partial_.version.serial, offset_, last_took_},
        relay_ == 0 ? Duration::max() : kPieceWithin);
    await_piece();
  });
}

rpc::ItemReader Download::ask_for_pieces(const wire::Source& source, const wire::Pieces& request,
                                         Duration timeout) const {
  const bool is_relay = source.member != 0;
  const std::string service =
      is_relay ? subscriber_service(source.member) : std::string(wire::kTopicService);
  return owner_.peer.node->stream(is_relay ? source.peer : publisher_,
                                  ServiceRouter::function(wire::Pieces::kVerb, service),
                                  wire::write(request).payload(), timeout);
}

// While slow subscribers hold the publisher's places, it gives a newcomer only one of their values.
TopicVersion Download::known_to_source() const {
  return is_first_ && relay_ == 0 ? TopicVersion{known_.publisher_id} : known_;
}

void Download::try_source(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& error) {
    // A lack of memory here is not the relay's fault, unlike a port that cannot be opened.
    const bool is_own_fault = reader_ && dynamic_cast<const rpc::Error*>(&error) == nullptr &&
                              dynamic_cast<const EncodeError*>(&error) == nullptr;
    if (relay_ == 0 || is_own_fault) throw;
    owner_.peer.log(rpc::LogLevel::kInfo, "a relay of the topic {:?} failed: {}", owner_.topic,
                    error.what());
    owner_.meter.add(owner_.topic, &TopicStats::relay_failures);
    close_reader();
    began_ = Clock::now();
    ask_for_route(relay_);
  }
}

void Download::await_piece() {
  reader_->on_ready(owner_.executor.defer([this, call = reader_->call()] {
    if (!reader_ || reader_->call() != call) return;
    attempt([this] { try_source([this] { take_piece(); }); });
  }));
}

void Download::take_piece() {
  const std::optional<rpc::Message> item = reader_->take();
  if (!item) {
    const rpc::Future call = reader_->call();
    if (relay_ == 0 && call.error() != nullptr &&
        call.error()->kind() == rpc::ErrorKind::kOverloaded) {
      close_reader();
      return ask_after(kAskAgainAfter);  // The publisher has no room for the transfer yet.
    }
    call.reply();
    throw_malformed("a topic's value ended early");
  }
  const auto piece = wire::read_reply<wire::Piece>(*item);
  unlinked_since_.reset();
  if (piece.version.publisher_id != known_.publisher_id ||
      piece.version.serial <= known_to_source().serial || item->blocks.size() != 1 ||
      piece.offset >= piece.size || item->blocks[0].size > piece.size - piece.offset) {
    throw_malformed("a piece is of no value that was asked for");
  }
  if (piece.size > owner_.peer.options.limits.max_message_bytes) {
    throw EncodeError(fmt::format("a value of {} bytes is past max_message_bytes", piece.size));
  }
  if (piece.offset == 0) {
    partial_ = {piece.version, Snapshot::blank(piece.size, label(piece.version))};
    offset_ = 0;
  }
  if (!partial_.snapshot || piece.version.serial != partial_.version.serial ||
      piece.size != partial_.snapshot->bytes().size() || piece.offset != offset_) {
    throw_malformed("a piece of a topic's value is out of order");
  }
  const rpc::Block& block = item->blocks[0];
  partial_.snapshot->fill(offset_, {block.data.get(), block.size});
  offset_ += block.size;
  owner_.meter.add(owner_.topic, &TopicStats::bytes_fetched, block.size);
  owner_.relay.offer(partial_, offset_);
  if (offset_ < piece.size) return await_piece();
  reader_.reset();  // Its reply is on the way.
  finish(partial_);
}

void Download::finish(TopicValue value) {
  end_calls();
  partial_ = {};
  offset_ = 0;
  last_took_ = Clock::now() - began_;
  // It goes before the next poll, after which a publisher that is closing would wait no longer.
  if (owner_.peer.node->link(publisher_)) {
    const wire::Have have{owner_.topic, owner_.member, value.version, value.snapshot->locator(),
                          last_took_};
    owner_.peer.submit(publisher_, wire::kTopicService, have,
                       owner_.peer.options.limits.dead_after);
  }
  events_.on_value(std::move(value));
}

void Download::close_reader() {
  ++round_;
  if (const auto reader = std::exchange(reader_, std::nullopt)) reader->close();
}

void Download::end_calls() {
  is_active_ = false;
  unlinked_since_.reset();
  close_reader();
  if (const auto call = std::exchange(route_, std::nullopt)) call->cancel();
}

std::string Download::label(const TopicVersion& version) const {
  return fmt::format("{:016x}-{:016x}-{}-{}", version.publisher_id,
                     std::hash<std::string>()(owner_.topic), version.serial, version.number);
}

}  // namespace oxcart
