#include "oxcart/batching/batcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/ragged_items.h"
#include "oxcart/batching/staging.h"

namespace oxcart {
namespace {

template <typename Ready>
bool wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
          Batcher::TimePoint until, const Ready& ready) {
  if (until != Batcher::TimePoint::max()) return changed.wait_until(lock, until, ready);
  changed.wait(lock, ready);
  return true;
}

}  // namespace

Batcher::Batcher(BatcherOptions options)
    : options_(std::move(options)),
      uploader_(options_.device.is_cpu()
                    ? nullptr
                    : std::make_unique<Uploader>(options_.accelerator, options_.device)),
      host_buffers_(std::make_unique<BufferPool>()) {
  if (options_.size < 1) {
    throw std::invalid_argument(fmt::format("size must be at least 1, not {}", options_.size));
  }
  if (options_.capacity == 0U) throw std::invalid_argument("capacity must be at least 1, not 0");
  for (const auto& [path, pad] : options_.pad) pad.validate();
}

// The open batch's memory must not be reused while another stream is still writing to it.
Batcher::~Batcher() {
  try {
    if (last_write_) last_write_->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed writes nothing more.
  }
}

bool Batcher::add(const Tree& item, JoinMode mode, TimePoint until) {
  const bool has_rules = !options_.pad.empty() || !options_.values.by_path.empty() ||
                         options_.values.fallback == ValueMode::kStack;
  if (!has_rules) return add_as_it_is(item, mode, until);
  check_leaves(item);
  check_pad_paths(item.structure, options_.pad);
  std::vector<LeafRule> rules = rules_for(item);
  Tree clean = item;
  make_numbers_plain(clean, rules);
  if (std::optional<Tree> converted = with_lists_as_tensors(clean, rules, options_.pad)) {
    clean = std::move(*converted);
    rules = rules_for(clean);
  }
  count_rows(clean, {mode, options_.dim});
  measure(clean, {mode, options_.dim}, rules);
  return add_as_it_is(clean, mode, until);
}

std::vector<LeafRule> Batcher::rules_for(const Tree& item) const {
  return resolve_rules(item.structure, options_.values, options_.pad);
}

bool Batcher::add_as_it_is(const Tree& item, JoinMode mode, TimePoint until) {
  const Join join{mode, options_.dim};
  const std::int64_t rows = count_rows(item, join);
  check_spread(item, rows, options_.size);

  std::unique_lock lock(mutex_);
  if (!wait(room_made_, lock, until, [this] { return has_room(); })) return false;
  if (closed_) throw BatchError("the batcher is closed");
  if (open_) {
    if (open_->join().mode != mode) {
      throw BatchError(mode == JoinMode::kCat
                           ? "cat cannot add to a batch that stack began; flush it first"
                           : "stack cannot add to a batch that cat began; flush it first");
    }
    open_->check(item);
  }

  const std::size_t finished_before = finished_.size();
  try {
    copy_in(item, join, rows);
  } catch (...) {
    if (open_ && open_->rows() == 0) open_.reset();  // The item that shaped it was refused.
    if (finished_.size() > finished_before) announce(lock);
    throw;
  }
  if (finished_.size() > finished_before) announce(lock);
  return true;
}

void Batcher::copy_in(const Tree& item, Join join, std::int64_t rows) {
  follow_last_write();
  const bool writes_on_device = uploader_ && (last_write_ || !is_on_host(item));
  CopyPlan plan;
  for (std::int64_t offset = 0; offset < rows;) {
    if (!open_) {
      open_ = std::make_unique<BatchBuilder>(item, join, rules_for(item), options_.size,
                                             uploader_ ? uploader_->buffers() : *host_buffers_);
    }
    const std::int64_t count = std::min(rows - offset, open_->room());
    open_->append(item, offset, count, plan);
    plan.run();
    offset += count;
    if (open_->room() == 0) finish_batch();
  }
  if (writes_on_device && open_) {
    last_write_ =
        uploader_->accelerator().record(Accelerator::Stream::kCurrent, uploader_->device());
  }
}

// Each thread writes on its own stream, so the writes to one batch are chained.
void Batcher::follow_last_write() const {
  if (last_write_) last_write_->hold_current_stream();
}

bool Batcher::wait_for_room(TimePoint until) {
  std::unique_lock lock(mutex_);
  return wait(room_made_, lock, until, [this] { return has_room(); });
}

// A closed batcher keeps nobody waiting.
bool Batcher::has_room() const {
  return closed_ || !options_.capacity || finished_.size() < *options_.capacity;
}

void Batcher::finish_batch() {
  const std::unique_ptr<BatchBuilder> builder = std::move(open_);
  Tree batch = builder->finish();
  finished_.push_back(uploader_ ? uploader_->start(std::move(batch)) : Transfer{std::move(batch)});
  last_write_.reset();
}

void Batcher::announce(std::unique_lock<std::mutex>& lock) {
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  has_batch_.notify_all();
  for (const auto& callback : callbacks) callback();
}

std::optional<Tree> Batcher::get(TimePoint until) {
  std::unique_lock lock(mutex_);
  wait(has_batch_, lock, until, [this] { return closed_ || !finished_.empty(); });
  if (finished_.empty()) return std::nullopt;
  Transfer batch = std::move(finished_.front());
  finished_.pop_front();
  lock.unlock();
  room_made_.notify_all();
  return uploader_ ? uploader_->receive(std::move(batch)) : std::move(batch.tree);
}

void Batcher::flush() {
  std::unique_lock lock(mutex_);
  if (!open_) return;
  follow_last_write();
  finish_batch();
  announce(lock);
}

void Batcher::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  room_made_.notify_all();
  announce(lock);
}

std::size_t Batcher::size() const {
  const std::scoped_lock lock(mutex_);
  return finished_.size();
}

bool Batcher::exhausted() const {
  const std::scoped_lock lock(mutex_);
  return closed_ && finished_.empty();
}

void Batcher::when_ready(std::function<void()> callback) {
  if (!callback) throw std::invalid_argument("when_ready needs a callback");
  std::unique_lock lock(mutex_);
  callbacks_.push_back(std::move(callback));
  if (closed_ || !finished_.empty()) announce(lock);
}

}  // namespace oxcart
