#include "connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "link.h"

namespace oxcart::rpc {
namespace {

// A busy socket is written to this often at most, since a write costs more than a call.
constexpr Duration kShareWritesFor = std::chrono::microseconds(50);
constexpr std::size_t kMaxDeferredBody = 4096;

// What one link may read before the others get their turn.
constexpr std::size_t kBytesPerTurn = 4 << 20;
constexpr std::size_t kFramesPerTurn = 256;

// Each counter has one writer at a time, so it needs no atomic addition.
void add(std::atomic<std::uint64_t>& counter, std::uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

Connection::Connection(std::shared_ptr<Link> link, std::unique_ptr<Stream> stream,
                       const Limits& limits)
    : link_(std::move(link)),
      poller_(link_->hub().poller),
      stream_(std::move(stream)),
      decoder_(limits.max_message_bytes,
               [this](const BlockEntry& entry) { return stream_->adopt(entry); }) {}

bool Connection::pump() {
  try {
    if (has_unsent_.load()) {
      const std::scoped_lock lock(write_mutex_);
      flush();
    }
    // After a failed write, what the other end sent before it left is still worth reading, even
    // if it came too late for this pass's look at the descriptors.
    const bool failed = failed_.load();
    if (failed) stream_->on_readable();
    if (stream_->has_input()) read_frames();
    if (!failed || stream_->has_input()) return true;
  } catch (const ProtocolError& error) {
    shut_down(std::string("it broke the protocol: ") + error.what());
  } catch (const std::exception& error) {
    shut_down(error.what());
  }
  link_->lose(*this, failure_);
  return false;
}

void Connection::read_frames() {
  for (std::size_t bytes = 0, frames = 0; bytes < kBytesPerTurn && frames < kFramesPerTurn;) {
    const std::size_t count = stream_->read(decoder_.room());
    if (count == 0) return;
    bytes += count;
    if (std::optional<Frame> frame = decoder_.advance(count)) {
      ++frames;
      add(bytes_received_, frame->size());
      link_->receive(*this, *frame);
    }
  }
}

void Connection::send(const FrameHeader& header, std::string_view name, Parcel& parcel,
                      bool more_soon) {
  const std::scoped_lock lock(write_mutex_);
  if (failed_.load()) return;
  const bool defer = more_soon && is_socket() && parcel.blocks.empty() &&
                     parcel.body.size() <= kMaxDeferredBody &&
                     Clock::now() - last_write_ < kShareWritesFor;
  try {
    write_frame(header, name, parcel, defer);
  } catch (const std::exception& error) {
    fail(error.what());
    return;
  }
  // `has_unsent_` is set before the lease is read, so the pass that follows a lease sees it.
  if (defer && !poller_.is_leased()) flush();
}

void Connection::write_frame(const FrameHeader& header, std::string_view name, Parcel& parcel,
                             bool defer) {
  std::uint64_t size = 0;
  block_table_.clear();
  for (const Cargo& cargo : parcel.blocks) {
    block_table_.push_back({cargo.bytes.size(), kNotInArena});
    size += cargo.bytes.size();
    if (cargo.placement) {
      block_table_.back().arena_offset = cargo.placement->offset;
      cargo.placement->sent = true;
    }
  }
  const std::string_view table(reinterpret_cast<const char*>(block_table_.data()),
                               block_table_.size() * sizeof(BlockEntry));
  const std::array front{bytes_of(header), name, parcel.schema, table, parcel.body};
  for (const std::string_view piece : front) size += piece.size();
  add(bytes_sent_, size);

  std::size_t taken = outbox_.empty() && !defer ? stream_->write(front) : 0;
  for (const std::string_view piece : front) {
    const std::size_t skipped = std::min(taken, piece.size());
    taken -= skipped;
    outbox_.add_copy(piece.substr(skipped));
  }
  for (Cargo& cargo : parcel.blocks) {
    if (!cargo.placement) outbox_.add(cargo.bytes, std::move(cargo.copy), header.call);
  }
  if (defer) {
    has_unsent_ = true;
  } else {
    flush();
  }
}

void Connection::flush() {
  if (failed_.load()) return;
  try {
    if (!outbox_.empty()) {
      has_unsent_ = true;  // Before the ring can report room, or the pass for that would skip us.
      outbox_.flush(*stream_);
    }
    note_write();
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void Connection::note_write() {
  if (outbox_.empty() && has_unsent_.load()) has_unsent_ = false;
  if (!is_socket()) return;
  last_write_ = Clock::now();
  if (awaits_room_ == outbox_.empty()) {
    awaits_room_ = !awaits_room_;
    poller_.watch_writable(*this, awaits_room_);
  }
}

void Connection::end_loan(CallId call) {
  const std::scoped_lock lock(write_mutex_);
  try {
    outbox_.end_loan(call);
  } catch (const std::bad_alloc& error) {
    fail(error.what());
  }
}

void Connection::shut_down(std::string_view reason) {
  const std::scoped_lock lock(write_mutex_);
  fail(reason);
}

void Connection::fail(std::string_view reason) {
  if (failed_.load()) return;
  failure_ = reason;
  failed_ = true;
  outbox_.clear();
  has_unsent_ = false;
  shutdown(fd(), SHUT_RDWR);
}

Traffic Connection::traffic() const {
  return {bytes_sent_.load(std::memory_order_relaxed),
          bytes_received_.load(std::memory_order_relaxed)};
}

}  // namespace oxcart::rpc
