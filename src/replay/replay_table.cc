#include "replay/replay_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

#include "oxcart/base/random.h"
#include "oxcart/tree/detail/subtree.h"

namespace oxcart {
namespace {

constexpr std::int64_t kMaxCapacity = std::int64_t{1} << 48;
constexpr std::int64_t kMaxItemsAtOnce = std::int64_t{1} << 31;
// Writers may be ahead by twice `min_size`, and by this many items at least.
constexpr std::int64_t kLeastMargin = 128;

template <typename... Arguments>
void require(bool holds, fmt::format_string<const Arguments&...> message,
             const Arguments&... arguments) {
  if (!holds) throw std::invalid_argument(fmt::format(message, arguments...));
}

ReplayOptions checked_options(const ReplayOptions& options) {
  const std::int64_t capacity = options.capacity;
  require(capacity >= 1 && capacity <= kMaxCapacity, "capacity must be from 1 to {}, not {}",
          kMaxCapacity, capacity);
  for (const auto& [name, value] :
       {std::pair("window", options.window.value_or(1)), std::pair("min_size", options.min_size)}) {
    require(value >= 1 && value <= capacity, "{} must be from 1 to the capacity of {}, not {}",
            name, capacity, value);
  }
  require(options.alpha >= 0 && std::isfinite(options.alpha),
          "alpha must be finite, and 0 or more, not {}", options.alpha);
  const double ratio = options.samples_per_insert.value_or(1);
  require(ratio > 0 && std::isfinite(ratio),
          "samples_per_insert must be finite, and above 0, not {}", ratio);
  RowStore::check_memory(
      static_cast<double>(SumTree::bytes_for(capacity / options.window.value_or(1))),
      fmt::format("a capacity of {}", capacity));
  return options;
}

// SplitMix64, whose state is one number that any release can read. The result is in [0, 1).
double next_uniform(std::uint64_t& state) {
  std::uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return static_cast<double>(static_cast<std::int64_t>((bits ^ (bits >> 31)) >> 11)) * 0x1p-53;
}

// In floats where they have the range, which takes a third of the time.
double power(double base, double exponent) {
  if (exponent == 1) return base;
  if (exponent > 1 || base < 1e-30 || base > 1e30) return std::pow(base, exponent);
  return std::pow(static_cast<float>(base), static_cast<float>(exponent));
}

}  // namespace

ReplayTable::ReplayTable(const ReplayOptions& options)
    : options_(checked_options(options)),
      counters_{.generator = options.seed ? *options.seed : random_id()},
      status_{.stats = {.capacity = options.capacity}} {}

std::vector<double> ReplayTable::masses_of(std::vector<double> priorities) const {
  const double alpha = options_.alpha;
  for (double& value : priorities) {
    const double priority = value;
    require(priority >= 0 && std::isfinite(priority),
            "a priority must be finite, and 0 or more, not {}", priority);
    value = priority == 0 ? 0
            : alpha == 0  ? 1
                          : std::max(power(priority, alpha), std::numeric_limits<double>::min());
    require(value <= SumTree::kMaxMass, "the priority {} is too large for an alpha of {}", priority,
            alpha);
  }
  return priorities;
}

std::vector<double> ReplayTable::item_masses(const RowLayout& layout, const Insertion& insertion,
                                             ReplayArgument priority) const {
  const std::int64_t rows = insertion.count;
  const std::int64_t items = layout.items();
  require(rows <= kMaxItemsAtOnce / items, "one add takes at most {} items", kMaxItemsAtOnce);
  Numbers<double> given{{}, {1}};
  if (insertion.has_priority) given = read_numbers<double>(priority, "priority");
  const std::int64_t count = std::ssize(given.values);
  const bool is_per_item =
      items > 1 && count == items * rows && given.shape.size() >= 2 && given.shape[0] == items;
  require(count == 1 || count == rows || is_per_item,
          "priority has the shape {}, but must be one number, or {} for the rows{}",
          describe(ShapeView(given.shape)), rows,
          items > 1 ? fmt::format(", or ({}, {}) for the items", items, rows) : "");
  const std::vector<double> masses = masses_of(std::move(given.values));

  std::vector<double> valid;
  if (const auto leaf = layout.valid_leaf()) {
    valid = read_numbers<double>({Tree{{}, {insertion.rows.leaves[*leaf]}}}, "valid").values;
  }
  std::vector<double> by_row(rows * items);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t step = 0; step < items; ++step) {
      const std::int64_t at = step * rows + row;
      const double mass = masses[count == 1 ? 0 : is_per_item ? at : row];
      by_row[row * items + step] = valid.empty() || valid[at] != 0 ? mass : SumTree::kNoItem;
    }
  }
  return by_row;
}

ReplayTable::Insertion ReplayTable::check_add(ReplayArgument rows, ReplayArgument priority) {
  const RowStore* const store = status().store;
  Insertion insertion{read_rows(rows)};
  insertion.has_priority = !detail::Subtree(priority.tree, {}, priority.node).is_none();
  std::optional<RowLayout> first;
  const RowLayout& layout =
      store != nullptr ? store->layout : first.emplace(insertion.rows, options_.window);
  insertion.count = layout.match(insertion.rows);
  insertion.masses = item_masses(layout, insertion, priority);
  if (!first || insertion.count == 0) return insertion;

  Lock lock(mutex_);
  if (store_) {  // Another thread has been first.
    lock.unlock();
    return check_add(rows, priority);
  }
  store_ = std::make_unique<RowStore>(std::move(*first), options_.capacity);
  publish();
  return insertion;
}

bool ReplayTable::try_add(const Insertion& insertion) {
  if (insertion.count == 0) return true;
  const Lock lock(mutex_);
  if (!may_go(kAdd)) return false;
  RowStore& store = *store_;
  const std::int64_t end = counters_.rows + insertion.count;
  if (!unsaved_rows_.empty() && end - store.rows > std::ranges::min(unsaved_rows_)) {
    is_held_by_save_ = true;
    publish();
    return false;
  }

  const std::int64_t first = std::max(counters_.rows, end - store.rows);
  CopyPlan plan;
  for (std::int64_t row = first; row < end;) {
    const std::int64_t count = std::min(end - row, store.rows - row % store.rows);
    store.layout.scatter(insertion.rows, row - counters_.rows, count, store.row(row), plan);
    row += count;
  }
  plan.run();

  double& highest = counters_.highest_mass;
  const double factor = insertion.has_priority || highest == 0 ? 1 : highest;
  store.set_masses(first, std::span(insertion.masses).last((end - first) * store.layout.items()),
                   factor);
  highest = std::max(highest, factor * std::ranges::max(insertion.masses));
  counters_.inserted += std::ranges::count_if(insertion.masses, SumTree::is_item);
  counters_.rows = end;
  publish();
  return true;
}

void ReplayTable::check_sample(std::int64_t n, double beta) {
  require(n >= 1 && n <= kMaxItemsAtOnce, "n must be from 1 to {}, not {}", kMaxItemsAtOnce, n);
  require(beta >= 0 && std::isfinite(beta), "beta must be finite, and 0 or more, not {}", beta);
}

std::optional<Sample<>> ReplayTable::try_sample(std::int64_t n, double beta, AllocateArray allocate,
                                                std::uint64_t max_bytes) {
  const Status seen = status();
  if (!seen.is_open[kSample]) return std::nullopt;
  RowStore& store = *seen.store;
  const RowLayout& layout = store.layout;

  constexpr double kAlwaysFits = 64 << 20;
  constexpr std::int64_t kBytesOfADraw = 40;  // Its id, its weight and the two vectors below.
  const double bytes = static_cast<double>(n) * static_cast<double>(layout.item_bytes());
  require(bytes <= static_cast<double>(max_bytes),
          "a sample of {} has {} bytes, and max_message_bytes is {}", n, bytes, max_bytes);
  if (const double all = bytes + static_cast<double>(n * kBytesOfADraw); all > kAlwaysFits) {
    RowStore::check_memory(all, fmt::format("a sample of {}", n));
  }
  // With no lock held, since pinned memory may need the GIL.
  Sample<> sample{layout.allocate(n, allocate),
                  Array::empty(layout.kind(), DType::of(ElementType::kInt64), {n}),
                  Array::empty(layout.kind(), DType::of(ElementType::kFloat32), {n})};
  const std::span<std::int64_t> ids = sample.ids.elements<std::int64_t>();
  std::vector<double> numbers(n);
  std::vector<RowLayout::Item> places(n);

  Lock lock(mutex_);
  if (!may_go(kSample)) return std::nullopt;
  const SumTree& tree = store.tree;
  for (double& point : numbers) point = next_uniform(counters_.generator) * tree.total();
  tree.find(numbers, ids);
  const std::int64_t items = layout.items();
  const std::int64_t slots = store.rows * items;
  const std::int64_t oldest = oldest_row() * items;
  const std::int64_t oldest_slot = oldest % slots;
  const std::int64_t id_of_slot_0 = counters_.first_id + oldest - oldest_slot;
  const double least = tree.least();
  for (std::int64_t i = 0; i < n; ++i) {
    const std::int64_t slot = ids[i];
    const std::int64_t position = items == 1 ? slot : slot / items;
    places[i] = {store.row_at(position), slot - position * items};
    __builtin_prefetch(places[i].row);
    __builtin_prefetch(places[i].row + layout.row_bytes() - 1);
    numbers[i] = least / tree.mass(slot);
    ids[i] = id_of_slot_0 + slot + (slot < oldest_slot ? slots : 0);
  }
  layout.gather(places, sample.data);
  counters_.sampled += n;
  publish();
  lock.unlock();

  std::ranges::transform(numbers, sample.weights.elements<float>().begin(),
                         [beta](double ratio) { return static_cast<float>(power(ratio, beta)); });
  return sample;
}

std::int64_t ReplayTable::update(ReplayArgument ids, ReplayArgument priorities) {
  std::vector<std::int64_t> found = read_numbers<std::int64_t>(ids, "ids").values;
  const std::vector<double> masses =
      masses_of(read_numbers<double>(priorities, "priorities").values);
  require(masses.size() == found.size() || masses.size() == 1,
          "there are {} ids, but {} priorities", found.size(), masses.size());

  const Lock lock(mutex_);
  std::int64_t count = 0;
  if (store_) {
    SumTree& tree = store_->tree;
    const std::int64_t items = store_->layout.items();
    const std::int64_t slots = store_->rows * items;
    const std::int64_t oldest = oldest_row() * items;
    const std::int64_t oldest_slot = oldest % slots;
    const std::int64_t end = counters_.rows * items;
    const std::int64_t first_id = counters_.first_id;
    double highest = counters_.highest_mass;
    for (std::size_t i = 0; i < found.size(); ++i) {
      // Ids from before `identify` start from 0.
      const std::int64_t item = found[i] >= first_id ? found[i] - first_id : found[i];
      if (item < oldest || item >= end) continue;
      std::int64_t slot = oldest_slot + (item - oldest);
      slot -= slot >= slots ? slots : 0;
      if (!SumTree::is_item(tree.mass(slot))) continue;
      const double mass = masses[masses.size() == 1 ? 0 : i];
      tree.set(slot, mass);
      highest = std::max(highest, mass);
      found[count++] = slot;
    }
    counters_.highest_mass = highest;
    tree.refresh(std::span(found).first(count));
  }
  counters_.updated += count;
  counters_.ignored += std::ssize(found) - count;
  publish();
  return count;
}

void ReplayTable::identify() {
  const Lock lock(mutex_);
  if (std::exchange(is_identified_, true)) return;
  // Far above any count of items, and as far below an overflow.
  counters_.first_id = (std::int64_t{1} << 61) + static_cast<std::int64_t>(random_id() >> 3);
}

std::int64_t ReplayTable::oldest_row() const {
  return std::max<std::int64_t>(counters_.rows - store_->rows, 0);
}

// A call may go on while its side is not ahead, whatever its size. So one side always can.
bool ReplayTable::may_go(Side side) const {
  const std::int64_t size = store_ ? store_->tree.count() : 0;
  // Steps that start no item may keep even a full replay below `min_size`.
  if (size == 0 || (size < options_.min_size && counters_.rows < store_->rows)) return side == kAdd;
  if (!options_.samples_per_insert) return true;
  const double lead = static_cast<double>(counters_.inserted) -
                      static_cast<double>(counters_.sampled) / *options_.samples_per_insert;
  return side == kSample
             ? lead > 0
             : lead < static_cast<double>(std::max(2 * options_.min_size, kLeastMargin));
}

void ReplayTable::publish() {
  const Status status{{.size = store_ ? store_->tree.count() : 0,
                       .capacity = options_.capacity,
                       .bytes = store_ ? store_->bytes() : 0,
                       .inserted = counters_.inserted,
                       .sampled = counters_.sampled,
                       .updated = counters_.updated,
                       .ignored = counters_.ignored},
                      store_.get(),
                      {may_go(kAdd) && !is_held_by_save_, may_go(kSample)}};
  const Lock lock(status_mutex_);
  const std::array was_open = std::exchange(status_, status).is_open;
  if (status.is_open[kAdd] <= was_open[kAdd] && status.is_open[kSample] <= was_open[kSample])
    return;
  opened_.notify_all();
  for (const auto& [key, wake] : watchers_) wake();
}

ReplayTable::Status ReplayTable::status() const {
  const Lock lock(status_mutex_);
  return status_;
}

ReplayStats ReplayTable::stats() const { return status().stats; }

bool ReplayTable::is_open(Side side) const { return status().is_open[side]; }

rpc::Error ReplayTable::timeout_error(Side side) const {
  const ReplayStats now = stats();
  const std::optional<double> ratio = options_.samples_per_insert;
  const bool is_sampling_ahead =
      ratio && static_cast<double>(now.sampled) >= *ratio * static_cast<double>(now.inserted);
  std::string why = "a save has yet to write the rows that it would evict";
  if (side == kSample && (now.size == 0 || !is_sampling_ahead)) {
    why = fmt::format("the replay has {} items to draw, and its min_size is {}", now.size,
                      options_.min_size);
  } else if (ratio && (side == kSample || !is_sampling_ahead)) {
    why =
        fmt::format("the replay has drawn {} items for {} added, and its samples_per_insert is {}",
                    now.sampled, now.inserted, *ratio);
  }
  return {rpc::ErrorKind::kTimeout,
          fmt::format("{} timed out: {}", side == kAdd ? "add" : "sample", why)};
}

void ReplayTable::watch(const void* key, std::function<void()> wake) {
  const Lock lock(status_mutex_);
  watchers_.erase(key);
  if (wake) watchers_.emplace(key, std::move(wake));
}

void ReplayTable::wait(Side side, Deadline deadline) {
  Lock lock(status_mutex_);
  const auto has_opened = [&]() OXCART_REQUIRES(status_mutex_) { return status_.is_open[side]; };
  if (opened_.wait_until(lock, deadline.time, has_opened, deadline.interrupt)) return;
  lock.unlock();
  throw timeout_error(side);
}

}  // namespace oxcart
