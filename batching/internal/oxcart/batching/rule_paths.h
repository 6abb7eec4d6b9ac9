#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "oxcart/batching/rules.h"
#include "oxcart/tree/tree.h"

// A rule whose path is misspelt would apply to nothing, so items are checked against the paths.

namespace oxcart {

struct RulePath {
  std::string_view option;  ///< The name of the option that has it.
  std::string_view path;
};

/// The paths that name no node of `structure`. They point into the rules.
std::vector<RulePath> missing_paths(const Structure& structure, const ValueRules& values,
                                    const PadRules& pads);

/// Throws `BatchError` for the first of `missing` that `item` should have. It need not have one
/// that leads into a None.
void refuse_missing_paths(const Tree& item, std::span<const RulePath> missing);

}  // namespace oxcart
