#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "fast_methods.h"
#include "oxcart/tree/tree.h"

namespace oxcart::python {

namespace py = pybind11;

/// What becomes of the objects that are not containers.
enum class Leaves : std::uint8_t {
  kConverted,
  /// Any object, an Each or a Same is a leaf and goes to `owners`. The tree's leaves are None.
  kKept,
  kKeptWithPlainLists,  ///< So does a list of numbers, or of strings.
};

/// Where a handler's result has its state. The items of an Each there are kept as they are.
enum class StatePart : std::uint8_t {
  kNone,
  kWhole,
  kFirst,         ///< The first item of a tuple.
  kFirstObjects,  ///< Likewise, and a list or a tuple there counts as an Each.
  kFirstObject,   ///< Likewise, and it is itself kept as it is.
};

struct FlattenRules {
  std::size_t max_depth = kMaxDepth;
  std::size_t max_leaves = kAnyLeaves;
  bool allow_pickle = false;
  /// The tree is batched or split, so no container is pickled, unless it is in an Each or a Same.
  bool is_batched = false;
  /// For the result of a batch: an exception inside an Each is a leaf.
  bool allow_failures = false;
  bool allow_gifts = false;
  Leaves leaves = Leaves::kConverted;
  StatePart state = StatePart::kNone;
};

/// A tree whose arrays are views of Python objects.
struct Flattened {
  Tree tree;
  /// They keep NumPy's memory alive. Unless there are none, destroying this needs the GIL.
  std::vector<py::object> owners;
  /// If the leaves were kept: the object of each node that has a type.
  std::vector<py::object> containers{};
};

// All throw `EncodeError`, which names the path of what is at fault.
Flattened flatten(py::handle object, const FlattenRules& rules);
/// A tree that needs no owners: NumPy's arrays are copied.
Tree flatten_to_keep(py::handle object, const FlattenRules& rules);
Flattened flatten_arguments(const CallArguments& arguments, const FlattenRules& rules);

}  // namespace oxcart::python
