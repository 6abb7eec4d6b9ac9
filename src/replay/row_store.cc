#include "replay/row_store.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "oxcart/base/available_memory.h"

namespace oxcart {
namespace {

std::atomic<std::int64_t> unfilled_by_all_stores{0};

Mapping map_rows(const RowLayout& layout, std::int64_t rows, std::int64_t capacity) {
  if (rows == 0) {
    throw std::invalid_argument(fmt::format("a capacity of {} steps cannot hold an unroll of {}",
                                            capacity, layout.length()));
  }
  const std::int64_t tree_bytes = SumTree::bytes_for(rows * layout.items());
  const std::string what =
      fmt::format("a replay of {} rows of {} bytes each", rows, layout.row_bytes());
  RowStore::check_memory(static_cast<double>(rows) * static_cast<double>(layout.row_bytes()) +
                             static_cast<double>(tree_bytes),
                         what);
  Mapping memory = Mapping::anonymous(tree_bytes + rows * layout.row_bytes());
  if (!memory) throw std::invalid_argument("the system refuses the memory for " + what);
  // With small pages, nearly every draw would miss the TLB as well as the cache.
  madvise(memory.pages().data(), memory.pages().size(), MADV_HUGEPAGE);
  return memory;
}

}  // namespace

void RowStore::check_memory(double bytes, std::string_view what) {
  const auto available =
      static_cast<double>(std::max<std::int64_t>(available_memory() - unfilled_by_all_stores, 0));
  if (bytes <= available) return;
  throw std::invalid_argument(
      fmt::format("{} needs {:.3g} GB of memory, but only {:.3g} GB is available", what,
                  bytes / 1e9, available / 1e9));
}

RowStore::RowStore(RowLayout row_layout, std::int64_t capacity)
    : layout(std::move(row_layout)),
      rows(capacity / layout.length()),
      memory_(map_rows(layout, rows, capacity)),
      rows_(memory_.pages().data() + SumTree::bytes_for(rows * layout.items())),
      unfilled_bytes_(rows * layout.row_bytes()),
      tree(rows * layout.items(), memory_.pages().data()) {
  unfilled_by_all_stores += unfilled_bytes_;
}

RowStore::~RowStore() { unfilled_by_all_stores -= unfilled_bytes_; }

void RowStore::set_masses(std::int64_t number, std::span<const double> masses, double factor) {
  const std::int64_t filled =
      std::min(unfilled_bytes_, std::ssize(masses) / layout.items() * layout.row_bytes());
  unfilled_bytes_ -= filled;
  unfilled_by_all_stores -= filled;
  for (std::int64_t first = number % rows * layout.items(); !masses.empty(); first = 0) {
    const std::int64_t count = std::min(std::ssize(masses), rows * layout.items() - first);
    for (std::int64_t i = 0; i < count; ++i) tree.set(first + i, masses[i] * factor);
    tree.refresh(first, first + count);
    masses = masses.subspan(count);
  }
}

}  // namespace oxcart
