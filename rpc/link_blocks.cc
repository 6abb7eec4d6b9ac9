// How a `Link` makes the blocks of calls and replies ready to send.

#include "link.h"
#include "os/memory.h"

namespace oxcart::rpc {
namespace {

OutgoingBlock stow(const Payload& payload, std::size_t index, Arena* arena, Link::Blocks blocks) {
  const std::string_view bytes = payload.blocks[index];
  if (payload.keeper) return {bytes, {payload.keeper, const_cast<char*>(bytes.data())}, nullptr};
  OutgoingBlock cargo{bytes, payload.gifts.empty() ? nullptr : payload.gifts[index], nullptr};
  if (arena != nullptr) {
    cargo.placement = arena->placement_of(cargo.copy);
    if (!cargo.placement) cargo.placement = arena->place(bytes);
  }
  if (!cargo.placement && !cargo.copy && blocks == Link::Blocks::kCopied) {
    cargo.copy = copy_to_block(bytes).data;
    cargo.bytes = {cargo.copy.get(), bytes.size()};
  }
  return cargo;
}

}  // namespace

std::shared_ptr<Connection> Link::connection_for_blocks() {
  if (session_.state() != Session::State::kUp || !connection_) return nullptr;
  if (connection_->stream().arena() != nullptr && next_trim_ == kNever) {
    next_trim_ = Clock::now() + Arena::kTrimEvery;
    node_state_->sweep.ring_by(next_trim_);
  }
  return connection_;
}

Block Link::allocate(std::size_t size) {
  Lock lock(mutex_);
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  lock.unlock();
  Arena* const arena = connection ? connection->stream().arena() : nullptr;
  return arena != nullptr ? arena->reserve(size) : Block();
}

// Copies with the lock released. Should shared memory go meanwhile, the session forgets the call or
// ticket, so a placement never reaches a connection other than its own.
OutgoingMessage Link::prepare(const Payload& payload, Blocks blocks, TimePoint& now, Lock& lock) {
  OutgoingMessage parcel{payload.schema, payload.body};
  const bool is_long = parcel.content_bytes() > kMaxContentBytes;
  if (payload.blocks.empty() && !is_long) return parcel;
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  Arena* const arena = connection ? connection->stream().arena() : nullptr;
  lock.unlock();
  if (is_long) parcel.keep();
  parcel.blocks.reserve(payload.blocks.size());
  if (!connection && is_glob(name_)) blocks = Blocks::kCopied;  // A loan cannot be handed over.
  for (std::size_t i = 0; i < payload.blocks.size(); ++i) {
    parcel.blocks.push_back(stow(payload, i, arena, blocks));
  }
  lock.lock();
  now = Clock::now();
  return parcel;
}

}  // namespace oxcart::rpc
