#include "unflatten.h"

#include <fmt/format.h>

#include <algorithm>

#include "errors.h"
#include "gil.h"
#include "node_kinds.h"
#include "oxcart/base/cases.h"
#include "package.h"
#include "tensors.h"
#include "values.h"

namespace oxcart::python {
namespace {

// Keeps the garbage collector out while a wide tree is built. It would go over the new tensors
// again and again, and then over the whole heap, which makes the time worse than linear.
class CollectorPause {
 public:
  explicit CollectorPause(const Tree& tree)
      : resumes_(tree.leaves.size() >= kWide && !runs_python(tree) && PyGC_Disable() != 0) {}
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (resumes_) PyGC_Enable();
  }

 private:
  static constexpr std::size_t kWide = 512;

  // That would let other threads in, which must not find the collector off.
  static bool runs_python(const Tree& tree) {
    const Cases is_native{[](const Value& value) {
                            return !std::holds_alternative<Pickled>(value) &&
                                   !std::holds_alternative<TypedValue>(value);
                          },
                          [](const Array& array) {
                            return array.kind == ArrayKind::kTensor && converts_natively(array);
                          },
                          [](const Composite&) { return false; }};
    return std::ranges::any_of(tree.structure.nodes(), [&](const TreeNode& node) {
      if (!node.key.empty() && static_cast<Tag>(node.key.front()) >= Tag::kObject) return true;
      if (node.kind == NodeKind::kLeaf) return !std::visit(is_native, tree.leaves[node.first_leaf]);
      return has_type(node.kind) || node.kind == NodeKind::kEach;
    });
  }

  const bool resumes_;
};

class Unflattener {
 public:
  /// `kept` stands in for the tree's leaves, unless it is null, and then has its `containers`.
  Unflattener(const Tree& tree, Arrays arrays, py::handle kept = {},
              std::span<const py::object> containers = {})
      : tree_(tree),
        arrays_(arrays),
        kept_(kept),
        containers_(containers),
        nodes_(tree.structure.nodes()) {}

  template <typename Result>
  Result run(Result (Unflattener::*build_root)(std::size_t)) {
    const CollectorPause pause(tree_);
    try {
      return (this->*build_root)(0);
    } catch (const std::exception&) {
      throw EncodeError(fmt::format("cannot decode {}: {}",
                                    quote_path(tree_.structure.node_path(at_)), current_message()));
    }
  }

  Arguments build_arguments(std::size_t node) {
    InlinedVector<py::object, 8> positional;
    py::object kwargs;
    for_children(node, [&](std::size_t child) {
      if (!nodes_[child].key.starts_with(static_cast<char>(Tag::kString))) {
        return positional.push_back(build(child));
      }
      if (!kwargs) kwargs = py::dict();
      kwargs[from_key(nodes_[child].key)] = build(child);
    });
    py::tuple args(positional.size());
    for (std::size_t i = 0; i < positional.size(); ++i) {
      PyTuple_SET_ITEM(args.ptr(), i, positional[i].release().ptr());
    }
    return {std::move(args), std::move(kwargs)};
  }

  py::object build(std::size_t node) {
    at_ = node;
    switch (nodes_[node].kind) {
      case NodeKind::kLeaf:
        if (kept_) return kept_[py::int_(nodes_[node].first_leaf)];
        return std::visit(Cases{[](const Value& value) { return from_value(value); },
                                [this](const Array& array) { return from_array(array, arrays_); },
                                [this](const Composite& composite) {
                                  return from_composite(composite, arrays_);
                                }},
                          tree_.leaves[nodes_[node].first_leaf]);
      case NodeKind::kList:
        return items(node);
      case NodeKind::kTuple:
        return py::tuple(items(node));
      case NodeKind::kEach:
        return call(package().each_type, items(node));
      case NodeKind::kDict:
        return entries(node);
      case NodeKind::kOrderedDict:
        return call(package().ordered_dict_type, entries(node));
      case NodeKind::kArguments:
        throw_malformed("arguments stand where a value should");
      default:
        return build_typed(node);
    }
  }

 private:
  template <typename Visit>
  void for_children(std::size_t node, const Visit& visit) {
    for (std::size_t child = node + 1; child < nodes_[node].end; child = nodes_[child].end) {
      visit(child);
    }
    at_ = node;
  }

  py::list items(std::size_t node) {
    py::list items;
    for_children(node, [&](std::size_t child) { items.append(build(child)); });
    return items;
  }

  py::dict entries(std::size_t node) {
    py::dict entries;
    for_children(node,
                 [&](std::size_t child) { entries[from_key(nodes_[child].key)] = build(child); });
    return entries;
  }

  py::object build_typed(std::size_t index) {
    const TreeNode& node = nodes_[index];
    const py::handle original = kept_ ? containers_[typed_count_++].ptr() : nullptr;
    const py::object children = has_keys(node.kind) ? py::object(entries(index)) : items(index);
    // A C++ sender may leave the context out.
    const py::object context = node.context.empty() ? py::none() : from_literal(node.context);
    const std::string_view kind = name_of_node_kind(node.kind);
    return kept_ ? call(package().build_any_container, kind, node.type_name, children, context,
                        original)
                 : call(package().build_container, kind, node.type_name, children, context);
  }

  const Tree& tree_;
  const Arrays arrays_;
  const py::handle kept_;
  const std::span<const py::object> containers_;
  std::size_t typed_count_ = 0;
  const std::span<const TreeNode> nodes_;
  std::size_t at_ = 0;  // The node being built, for errors.
};

}  // namespace

py::object unflatten(const Tree& tree, Arrays arrays) {
  return Unflattener(tree, arrays).run(&Unflattener::build);
}

py::object unflatten(const Structure& structure, std::span<const py::object> containers,
                     const py::list& leaves) {
  const Tree tree{structure, {}};
  return Unflattener(tree, Arrays::kTensors, leaves, containers).run(&Unflattener::build);
}

Arguments unflatten_arguments(const Tree& tree, Arrays arrays) {
  return Unflattener(tree, arrays).run(&Unflattener::build_arguments);
}

}  // namespace oxcart::python
