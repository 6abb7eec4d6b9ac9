#pragma once

#include <cstdint>
#include <span>

#include "oxcart/base/mapping.h"
#include "replay/row_layout.h"
#include "replay/sum_tree.h"

namespace oxcart {

/// The memory of a replay: a ring of rows, and a mass for each item that starts in one. Rows are
/// numbered from the first that was ever added. Pages are taken only as they are written.
class RowStore {
 public:
  /// Throws `std::invalid_argument` unless so many more bytes fit beside what the stores of this
  /// process have yet to fill. `what` starts the message.
  static void check_memory(double bytes, std::string_view what);

  /// `capacity` is in steps. Throws `std::invalid_argument`.
  RowStore(RowLayout row_layout, std::int64_t capacity);
  RowStore(const RowStore&) = delete;
  RowStore& operator=(const RowStore&) = delete;
  ~RowStore();

  std::int64_t bytes() const { return std::ssize(memory_.pages()); }
  char* row(std::int64_t number) const { return row_at(number % rows); }
  char* row_at(std::int64_t position) const { return rows_ + position * layout.row_bytes(); }
  /// Gives the rows from `number` on their masses, and counts them as filled.
  void set_masses(std::int64_t number, std::span<const double> masses, double factor);

  const RowLayout layout;
  const std::int64_t rows;

 private:
  const Mapping memory_;
  char* const rows_;
  std::int64_t unfilled_bytes_;

 public:
  SumTree tree;
};

}  // namespace oxcart
