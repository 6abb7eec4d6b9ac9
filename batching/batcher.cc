#include "oxcart/batching/batcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <utility>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/ragged_items.h"
#include "oxcart/batching/rule_paths.h"
#include "oxcart/batching/staging.h"

namespace oxcart {
namespace {

BatchLimits limits_of(const BatcherOptions& options) { return {options.size, options.max_cost}; }

}  // namespace

Batcher::Batcher(BatcherOptions options)
    : options_(std::move(options)),
      uploader_(options_.device.is_cpu() ? nullptr : std::make_unique<Uploader>(options_.device)),
      host_buffers_(std::make_unique<BufferPool>()),
      open_rows_(std::make_unique<PaddedRows>()),
      uses_gpu_(uploader_ != nullptr) {
  if (options_.size < 1) {
    throw std::invalid_argument(fmt::format("size must be at least 1, not {}", options_.size));
  }
  if (options_.capacity == 0U) throw std::invalid_argument("capacity must be at least 1, not 0");
  for (const auto& [path, pad] : options_.pad) pad.validate();
  if (options_.max_cost && (*options_.max_cost < 1 || options_.pad.empty())) {
    throw std::invalid_argument(
        "max_cost counts padded positions, so it needs pad, and to be at least 1");
  }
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
  if (!has_rules) return add_as_it_is(item, mode, {}, until);
  check_leaves(item);
  refuse_missing_paths(item, missing_paths(item.structure, options_.values, options_.pad));
  const std::vector<LeafRule> rules = rules_for(item);
  const std::optional<Tree> converted = with_lists_as_tensors(item, rules, options_.pad);
  return converted ? add_as_it_is(*converted, mode, rules_for(*converted), until)
                   : add_as_it_is(item, mode, rules, until);
}

std::vector<LeafRule> Batcher::rules_for(const Tree& item) const {
  return resolve_rules(item.structure, options_.values, options_.pad);
}

// With no `rules`, no number is stacked and no leaf is padded.
bool Batcher::add_as_it_is(const Tree& item, JoinMode mode, std::span<const LeafRule> rules,
                           TimePoint until) {
  const Join join{mode, options_.dim};
  const std::int64_t rows = count_rows(item, join, rules);
  const Extents extents = measure(item, join, rules);
  limits_of(options_).check_cost(extents);
  check_spread(item, rows, limits_of(options_).rows_allowed(extents));

  Lock lock(mutex_);
  do {
    if (!await_room(lock, until)) return false;
  } while (await_writer(lock));
  if (closed_) throw BatchError("the batcher is closed");
  if (open_) {
    if (open_->join().mode != mode) {
      throw BatchError(mode == JoinMode::kCat
                           ? "cat cannot add to a batch that stack began; flush it first"
                           : "stack cannot add to a batch that cat began; flush it first");
    }
    open_->check(item);
  }
  uses_gpu_ = uses_gpu_ || !is_on_host(item);
  write(lock, [&]() OXCART_REQUIRES(mutex_) { copy_in(item, join, rows, extents); });
  return true;
}

// Returns whether it had to wait.
bool Batcher::await_writer(Lock<>& lock) {
  if (!writer_) return false;
  if (writer_ == std::this_thread::get_id()) {
    throw BatchError("a signal handler cannot add to or flush a batcher that it has interrupted");
  }
  room_made_.wait(lock, [this]() OXCART_REQUIRES(mutex_) { return !writer_; });
  return true;
}

// Runs `work` on the open batch, closes the batcher if that has been asked for, and hands over the
// batches that were finished. It may release the lock.
template <typename Work>
void Batcher::write(Lock<>& lock, const Work& work) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  std::exception_ptr error;
  const auto attempt = [&](const auto& step) OXCART_NO_THREAD_SAFETY_ANALYSIS {
    const bool unlocks = uses_gpu_;
    if (unlocks) {
      writer_ = std::this_thread::get_id();
      lock.unlock();
    }
    try {
      step();
    } catch (...) {
      if (!error) error = std::current_exception();
      if (open_ && open_->rows() == 0) open_.reset();  // The item that shaped it was refused.
    }
    if (unlocks) {
      lock.lock();
      writer_.reset();
      room_made_.notify_all();
    }
  };
  attempt(work);
  if (drops_last_ && !closed_) {
    attempt([this, drop = *drops_last_]() OXCART_REQUIRES(mutex_) { end_open_batch(drop); });
    closed_ = true;
    room_made_.notify_all();
  }
  if (closed_ || !written_.empty()) {
    finished_.splice(finished_.end(), written_);
    announce(lock);
  }
  if (error) std::rethrow_exception(error);
}

void Batcher::copy_in(const Tree& item, Join join, std::int64_t rows, const Extents& extents) {
  follow_last_write();
  const bool writes_on_device = uploader_ && (last_write_ || !is_on_host(item));
  CopyPlan plan;
  for (std::int64_t offset = 0; offset < rows;) {
    if (!open_) {
      open_ = std::make_unique<BatchBuilder>(item, join, rules_for(item), options_.size,
                                             uploader_ ? uploader_->buffers() : *host_buffers_);
      *open_rows_ = {};
    }
    const std::int64_t count = rows_that_fit(rows - offset, extents);
    if (count > 0) {
      open_->append(item, offset, count, plan);
      plan.run();
      offset += count;
      if (!extents.empty()) open_rows_->add(extents, count);
    }
    if (count == 0 || open_->rows() == limits_of(options_).rows_allowed(open_rows_->extents()))
      finish_batch();
  }
  if (writes_on_device && open_) {
    last_write_ = Accelerator::get().record(uploader_->device());
  }
}

// How many of the rows the open batch can take. An empty batch takes at least one.
std::int64_t Batcher::rows_that_fit(std::int64_t rows, const Extents& extents) const {
  if (extents.empty()) return std::min(rows, open_->room());
  PaddedRows padded = *open_rows_;
  padded.add(extents, 0);
  const std::int64_t count =
      std::min(rows, limits_of(options_).rows_allowed(padded.extents()) - padded.count());
  if (count <= 0) return 0;
  padded.add(extents, count);
  return limits_of(options_).has_excess_padding(padded) ? 0 : count;
}

// Each thread writes on its own stream, so the writes to one batch are chained.
void Batcher::follow_last_write() const {
  if (last_write_) last_write_->hold_current_stream();
}

bool Batcher::wait_for_room(TimePoint until) {
  Lock lock(mutex_);
  return await_room(lock, until);
}

// A closed batcher keeps nobody waiting.
bool Batcher::await_room(Lock<>& lock, TimePoint until) {
  const auto has_room = [this]() OXCART_REQUIRES(mutex_) {
    return closed_ || !options_.capacity || finished_.size() < *options_.capacity;
  };
  return has_room() || room_made_.wait_until(lock, until, has_room);
}

void Batcher::finish_batch() {
  const std::unique_ptr<BatchBuilder> builder = std::move(open_);
  Tree batch = builder->finish();
  written_.push_back(uploader_ ? uploader_->start(std::move(batch)) : Transfer{std::move(batch)});
  last_write_.reset();
}

void Batcher::announce(Lock<>& lock) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  has_batch_.notify_all();
  for (const auto& [number, callback] : callbacks) callback();
}

std::optional<Tree> Batcher::get(TimePoint until) {
  Lock lock(mutex_);
  has_batch_.wait_until(lock, until,
                        [this]() OXCART_REQUIRES(mutex_) { return closed_ || !finished_.empty(); });
  if (finished_.empty()) return std::nullopt;
  Transfer batch = std::move(finished_.front());
  finished_.pop_front();
  lock.unlock();
  room_made_.notify_all();
  return uploader_ ? uploader_->receive(std::move(batch)) : std::move(batch.tree);
}

void Batcher::end_open_batch(bool drop) {
  if (!open_) return;
  if (drop) {
    if (last_write_) last_write_->wait();  // As in the destructor.
    open_.reset();
  } else {
    follow_last_write();
    finish_batch();
  }
}

void Batcher::flush() {
  Lock lock(mutex_);
  await_writer(lock);
  write(lock, [this]() OXCART_REQUIRES(mutex_) { end_open_batch(/*drop=*/false); });
}

void Batcher::close(bool drop_last) {
  Lock lock(mutex_);
  if (!drops_last_) drops_last_ = drop_last;
  if (writer_ == std::this_thread::get_id()) return;  // The write that this interrupted closes it.
  await_writer(lock);
  write(lock, [] {});
}

std::size_t Batcher::size() const {
  const Lock lock(mutex_);
  return finished_.size();
}

bool Batcher::exhausted() const {
  const Lock lock(mutex_);
  return closed_ && finished_.empty();
}

std::uint64_t Batcher::when_ready(std::function<void()> callback) {
  if (!callback) throw std::invalid_argument("when_ready needs a callback");
  Lock lock(mutex_);
  const std::uint64_t number = next_callback_++;
  callbacks_.emplace(number, std::move(callback));
  if (closed_ || !finished_.empty()) announce(lock);
  return number;
}

void Batcher::remove_callback(std::uint64_t number) {
  Lock lock(mutex_);
  const auto removed = callbacks_.extract(number);  // Destroyed with no lock held.
  lock.unlock();
}

}  // namespace oxcart
