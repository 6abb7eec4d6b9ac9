#include "groups/collectives/outline.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <optional>
#include <variant>

#include "groups/collectives/buckets.h"
#include "oxcart/base/cases.h"

namespace oxcart {
namespace {

std::optional<std::int64_t> as_integer(const Value& value) {
  if (const bool* flag = std::get_if<bool>(&value)) return *flag ? 1 : 0;
  const auto* integer = std::get_if<std::int64_t>(&value);
  return integer != nullptr ? std::optional(*integer) : std::nullopt;
}

// Nothing if an integer overflows.
std::optional<Value> combine(const Value& a, const Value& b, ReduceOp op) {
  const auto i = as_integer(a);
  const auto j = as_integer(b);
  const double x = as_real(a).value();
  const double y = as_real(b).value();
  if (std::isnan(y)) return b;
  if (op == ReduceOp::kMin) return (i && j ? *j < *i : y < x) ? b : a;
  if (op == ReduceOp::kMax) return (i && j ? *j > *i : y > x) ? b : a;
  if (!i || !j || op == ReduceOp::kMean) return x + y;
  std::int64_t sum = 0;
  return __builtin_add_overflow(*i, *j, &sum) ? std::nullopt : std::optional<Value>(sum);
}

const Value& value_at(const Tree& outline, std::size_t sorted) {
  const auto* value =
      std::get_if<Value>(&outline.leaves[outline.structure.sorted_leaves()[sorted]]);
  if (value == nullptr) throw_malformed("an outline holds an array");
  return *value;
}

std::string said(const Value& value) {
  const auto* text = std::get_if<std::string>(&value);
  return text != nullptr ? *text : describe(value);
}

}  // namespace

std::optional<double> as_real(const Value& value) {
  if (const auto integer = as_integer(value)) return static_cast<double>(*integer);
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? std::optional(*real) : std::nullopt;
}

std::string_view name_of(ReduceOp op) {
  constexpr std::array kNames{"sum", "mean", "min", "max"};
  return kNames.at(static_cast<std::size_t>(op));
}

Tree outline_of(const Tree& tree, ReduceOp op) {
  check_leaves(tree);
  using Outlined = std::optional<Value>;
  const Cases outline_leaf{
      [](const Value& value) {
        return as_real(value) || std::holds_alternative<std::monostate>(value) ? Outlined(value)
                                                                               : std::nullopt;
      },
      [op](const Array& array) {
        return Buckets::can_reduce(array, op)
                   ? Outlined(fmt::format("{} {}{}", array.dtype.name(), describe(array.sizes),
                                          array.device.is_cpu() ? "" : " on CUDA"))
                   : std::nullopt;
      },
      [](const Composite&) { return Outlined(); }};
  Tree outline{tree.structure, {}};
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    Outlined leaf = std::visit(outline_leaf, tree.leaves[i]);
    if (!leaf) {
      throw BatchError(fmt::format("cannot take the {} of {} at {}; give a function as op",
                                   name_of(op), describe(tree.leaves[i]),
                                   quote_path(tree.structure.leaf_path(i))));
    }
    outline.leaves.emplace_back(std::move(*leaf));
  }
  return outline;
}

Tree merge_outlines(std::span<const Tree> outlines, std::span<const std::string> names,
                    ReduceOp op) {
  Tree merged = outlines.front();
  const Structure& structure = merged.structure;
  for (std::size_t rank = 1; rank < outlines.size(); ++rank) {
    if (!structure.matches(outlines[rank].structure)) {
      throw BatchError(fmt::format("the member '{}' differs from '{}': {}", names[rank], names[0],
                                   structure.difference(outlines[rank].structure)));
    }
  }
  for (std::size_t sorted = 0; sorted < merged.leaves.size(); ++sorted) {
    const std::size_t leaf = structure.sorted_leaves()[sorted];
    const Value& first = value_at(outlines[0], sorted);
    Value total = first;
    for (std::size_t rank = 1; rank < outlines.size(); ++rank) {
      const Value& other = value_at(outlines[rank], sorted);
      if (as_real(first) && as_real(other)) {
        const std::optional<Value> next = combine(total, other, op);
        if (!next) {
          throw BatchError(fmt::format("the sum at {} does not fit 64 bits",
                                       quote_path(structure.leaf_path(leaf))));
        }
        total = *next;
      } else if (!identical(first, other)) {
        throw BatchError(fmt::format("the members differ at {}: '{}' has {}, and '{}' has {}",
                                     quote_path(structure.leaf_path(leaf)), names[0], said(first),
                                     names[rank], said(other)));
      }
    }
    if (const auto sum = as_real(total); sum && op == ReduceOp::kMean) {
      total = *sum / static_cast<double>(outlines.size());
    }
    merged.leaves[leaf] = std::move(total);
  }
  return merged;
}

}  // namespace oxcart
