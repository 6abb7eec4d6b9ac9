#include <pybind11/pybind11.h>

#include <utility>
#include <vector>

#include "bindings.h"
#include "flatten.h"
#include "oxcart/tree/errors.h"
#include "unflatten.h"

// Trees whose leaves stay Python objects, for operations within one process.

namespace oxcart::python {
namespace {

// A structure, with the objects that its containers are rebuilt to be like.
struct LocalStructure {
  Structure structure;
  std::vector<py::object> containers;
};

py::tuple take_apart(py::handle tree, bool keep_plain_lists) {
  Flattened flat =
      flatten(tree, {.leaves = keep_plain_lists ? Leaves::kKeptWithPlainLists : Leaves::kKept});
  py::list leaves;
  for (const py::object& leaf : flat.owners) leaves.append(leaf);
  return py::make_tuple(LocalStructure{flat.tree.structure, std::move(flat.containers)}, leaves);
}

// The leaves of a tree of the structure `theirs`, in the order of `ours`.
py::list align(const Structure& ours, const Structure& theirs, const py::list& leaves) {
  if (ours == theirs) return leaves;
  if (!ours.matches(theirs)) throw BatchError(ours.difference(theirs));
  py::list aligned(ours.leaf_count());
  for (std::size_t i = 0; i < ours.leaf_count(); ++i) {
    aligned[ours.sorted_leaves()[i]] = leaves[theirs.sorted_leaves()[i]];
  }
  return aligned;
}

void add_paths(const Structure& structure, std::size_t node, const std::string& path,
               py::list& out) {
  const std::span<const TreeNode> nodes = structure.nodes();
  if (nodes[node].kind == NodeKind::kLeaf) out.append(path);
  std::size_t position = 0;
  for (std::size_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
    add_paths(structure, child, child_path(path, nodes[child].key, position++), out);
  }
}

py::list leaf_paths(const Structure& structure) {
  py::list paths;
  add_paths(structure, 0, "", paths);
  return paths;
}

}  // namespace

void bind_structures(py::module_& module) {
  py::class_<LocalStructure>(module, "Structure")
      .def("align",
           [](const LocalStructure& ours, const LocalStructure& theirs, const py::list& leaves) {
             return align(ours.structure, theirs.structure, leaves);
           })
      .def("paths", [](const LocalStructure& local) { return leaf_paths(local.structure); })
      .def("build", [](const LocalStructure& local, const py::list& leaves) {
        return unflatten(local.structure, local.containers, leaves);
      });
  module.def("take_apart", &take_apart);
}

}  // namespace oxcart::python
