#include "link/connection.h"

#include <sys/socket.h>

#include <utility>

#include "link/link.h"

namespace oxcart::rpc {
namespace {

// A busy socket is written to this often at most, since a write costs more than a call.
constexpr Duration kShareWritesFor = std::chrono::microseconds(50);

// What one link may read before the others get their turn.
constexpr std::size_t kBytesPerTurn = 1 << 20;
constexpr std::size_t kFramesPerTurn = 256;

// A store to a flag that other threads poll costs far more than a load.
void set(std::atomic<bool>& flag, bool value) {
  if (flag.load() != value) flag = value;
}

}  // namespace

Connection::Connection(std::shared_ptr<Link> link, std::unique_ptr<ByteStream> stream)
    : link_(std::move(link)), poller_(link_->node_state().poller), stream_(std::move(stream)) {}

bool Connection::has_work() const {
  return stream_->has_input() || has_unsent() || flush_missed_ || failed_.load() || dropped_.load();
}

bool Connection::pump(TimePoint lately) {
  if (dropped_.load()) return false;
  try {
    flush_missed_ = needs_flush_.load() && !link_->try_flush();
    // After a failed write, what the other end sent before it left is still worth reading, even
    // if it came too late for this pass's look at the descriptors.
    const bool failed = failed_.load();
    if (failed) stream_->on_readable();
    if (stream_->has_input()) read_frames(lately);
    if (!failed || stream_->has_input()) return !dropped_.load();
    link_->cut(*this, failure_);
  } catch (const StreamEnded& error) {
    // A failed write shuts the socket down, so the end of input then says less than it does.
    link_->cut(*this, failed_.load() ? failure_.c_str() : error.what());
  } catch (const ProtocolError& error) {
    link_->end(*this, std::string("it broke the protocol: ") + error.what());
  } catch (const std::bad_alloc&) {
    link_->end(*this, "there was no memory for a message");
  } catch (const std::exception& error) {
    link_->end(*this, error.what());
  }
  return false;
}

bool Connection::try_idle() { return !std::exchange(was_used_, false) && !has_unsent() && arm(); }

void Connection::on_activated() {
  was_used_ = true;
  stream_->disarm();
}

void Connection::read_frames(TimePoint lately) {
  std::size_t bytes = 0;
  std::size_t frames = 0;
  while (bytes < kBytesPerTurn && frames < kFramesPerTurn && !is_input_paused_.load()) {
    const std::size_t count = stream_->read(decoder_->room());
    if (count == 0) break;
    bytes += count;
    was_used_ = true;
    if (std::optional<Frame> frame = decoder_->advance(count)) {
      ++frames;
      if (frame->header.kind == FrameKind::kRequest) {
        link_->receive_request(*this, *frame);
      } else {
        // A socket's send window is worked out from the times of its acknowledgements, and a long
        // request's deadline from that of its head.
        const bool is_timed = is_socket() || frame->header.kind == FrameKind::kLongRequest;
        link_->receive(*this, *frame, is_timed ? Clock::now() : lately);
      }
      if (dropped_.load()) return;
    }
  }
  if (bytes > 0 && frames == 0) link_->on_heard(*this);
}

std::size_t Connection::write(std::span<const std::string_view> pieces) {
  if (failed_.load()) return 0;
  try {
    return stream_->write(pieces);
  } catch (const std::exception& error) {
    fail(error.what());
    return 0;
  }
}

// `needs_flush_` is set before the lease is read, so the pass that follows a lease sees it.
bool Connection::defer() {
  if (!is_socket() || Clock::now() - last_write_ >= kShareWritesFor) return false;
  set(needs_flush_, true);
  poller_.activate(*this);
  return poller_.is_leased();
}

void Connection::on_flushed(Backlog backlog) {
  if (failed_.load()) return;
  try {
    if (!stream_->flush()) backlog = Backlog::kBlocked;
  } catch (const std::exception& error) {
    fail(error.what());
    return;
  }
  // A ring may have reported room before the flag was up, so it is tried once more.
  const bool is_news = backlog != Backlog::kNone && !needs_flush_.load();
  const bool is_paused = backlog == Backlog::kPaused || (is_news && !is_socket());
  set(needs_flush_, backlog != Backlog::kNone);
  set(is_paused_, is_paused);
  poller_.activate(*this);  // Even with nothing left to send, since an answer is likely.
  if (is_paused) poller_.ask_for_pass();
  if (!is_socket()) return;
  last_write_ = Clock::now();
  if (awaits_room_ != (backlog == Backlog::kBlocked)) {
    awaits_room_ = !awaits_room_;
    poller_.watch_writable(*this, awaits_room_);
  }
}

void Connection::fail(std::string_view reason) {
  failure_ = reason;
  failed_ = true;
  needs_flush_ = is_paused_ = false;
  shutdown(fd(), SHUT_RDWR);
}

void Connection::pause_input(bool is_paused) { set(is_input_paused_, is_paused); }

void Connection::drop() {
  dropped_ = true;
  shutdown(fd(), SHUT_RDWR);
}

}  // namespace oxcart::rpc
