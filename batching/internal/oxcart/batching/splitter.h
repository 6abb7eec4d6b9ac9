#pragma once

#include "oxcart/base/function_ref.h"

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "oxcart/batching/collation.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

class KnownRecords;
struct RaggedLayout;

/// How a leaf of a share came out of the batch's result.
enum class Dealt : std::uint8_t { kByRows, kFromEach, kFromSame };

/// Whether one of a batch's calls has brought this text: as its caller's name, or in an Each.
using IsFromCall = FunctionRef<bool(std::string_view text)>;

/// One call's share of a batch's result. Its arrays are views of the result.
struct Share {
  /// The exception that the handler dealt to this call, if any.
  const Failure* failure() const;

  Tree tree;
  /// One for each leaf, or none when all are `kByRows`.
  std::vector<Dealt> dealt;
};

/// Deals a batch's result out to its calls.
class Splitter {
 public:
  /// `result` is on the host, and must outlive the splitter. Throws `BatchError` unless each of its
  /// arrays has `rows` rows, each Each has `calls` items, and no part of it is ambiguous.
  Splitter(const Tree& result, JoinMode mode, std::int64_t rows, std::size_t calls,
           IsFromCall is_from_call = nullptr, KnownRecords* records = nullptr);
  Splitter(const Splitter&) = delete;
  Splitter& operator=(const Splitter&) = delete;
  ~Splitter();

  /// A Padded becomes its data, trimmed to the call's own size.
  Share share(std::size_t call, std::int64_t first_row, std::int64_t rows) const;

 private:
  void check(std::size_t index, std::int64_t rows, std::size_t calls);
  Leaf cut(const Leaf& leaf, std::int64_t first_row, std::int64_t rows) const;
  Array trim(std::size_t node, std::int64_t first_row, std::int64_t rows) const;

  const Tree& result_;
  JoinMode mode_;
  bool has_same_ = false;
  std::map<std::size_t, std::vector<std::size_t>> items_;              // The nodes under each Each.
  std::map<std::size_t, std::unique_ptr<const RaggedLayout>> padded_;  // By node.
};

/// Joins the shares of a call that was spread over several batches, and had `rows` rows in all.
/// Their plain leaves, and what a Same held, must agree. Throws `BatchError`.
Tree rejoin(std::span<const Share> shares, std::int64_t rows);

}  // namespace oxcart
