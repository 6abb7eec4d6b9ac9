#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "oxcart/batching/collation.h"
#include "oxcart/batching/tree.h"

namespace oxcart {

/// One call's share of a batch's result. Its arrays are views of the result.
struct Share {
  /// The exception that the handler dealt to this call, if any.
  const Failure* failure() const;

  Tree tree;
  /// Which leaves came out of an Each. Empty when none did.
  std::vector<bool> dealt;
};

/// Deals a batch's result out to its calls.
class Splitter {
 public:
  /// `result` must outlive the splitter. Throws `BatchError` unless each of its arrays has `rows`
  /// rows, and each Each has `calls` items.
  Splitter(const Tree& result, JoinMode mode, std::int64_t rows, std::size_t calls);

  Share share(std::size_t call, std::int64_t first_row, std::int64_t rows) const;

 private:
  Leaf cut(const Leaf& leaf, std::int64_t first_row, std::int64_t rows) const;

  const Tree& result_;
  JoinMode mode_;
  std::map<std::size_t, std::vector<std::size_t>> items_;  // The nodes under each Each.
};

/// Joins the shares of a call that was spread over several batches, and had `rows` rows in all.
/// Plain leaves are the first share's, but dealt ones must agree. Throws `BatchError`.
Tree rejoin(std::span<const Share> shares, std::int64_t rows);

}  // namespace oxcart
