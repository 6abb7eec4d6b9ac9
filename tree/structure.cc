#include "oxcart/tree/detail/structure.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <vector>

#include "oxcart/tree/detail/bytes.h"
#include "oxcart/tree/detail/value.h"

namespace oxcart {
namespace {

constexpr char kLoneLeaf = static_cast<char>(NodeKind::kLeaf);

std::vector<std::size_t> sorted_children(std::span<const TreeNode> nodes, std::size_t parent) {
  std::vector<std::size_t> children;
  children.reserve(nodes[parent].arity);
  for (std::size_t child = parent + 1; child < nodes[parent].end; child = nodes[child].end) {
    children.push_back(child);
  }
  if (has_keys(nodes[parent].kind)) {
    std::ranges::stable_sort(children, {}, [nodes](std::size_t child) { return nodes[child].key; });
  }
  return children;
}

std::string describe(const TreeNode& node) {
  constexpr std::array kNames{"leaf", "list", "tuple",       "Each",
                              "",     "dict", "OrderedDict", "arguments"};
  if (node.kind == NodeKind::kLeaf) return "a leaf";
  const std::string_view name =
      has_type(node.kind) ? node.type_name : kNames.at(static_cast<std::size_t>(node.kind));
  return fmt::format("{} of length {}", name, node.arity);
}

}  // namespace

void check_leaf_count(std::size_t count, std::size_t max_leaves) {
  if (count <= max_leaves) return;
  throw EncodeError(
      fmt::format("a tree has more leaves or containers than max_leaves, which is {}", max_leaves));
}

struct Structure::Parsed {
  struct Sorted {
    std::string bytes;
    std::size_t hash = 0;
    std::vector<std::size_t> leaves;
  };

  Parsed(std::string_view source, std::size_t limit) : bytes(source), max_leaves(limit) {
    ByteReader in(bytes);
    parse_node(in, {}, 0);
    if (in.left() != 0) throw_malformed("bytes follow its structure");
  }

  void parse_node(ByteReader& in, std::string_view key, std::size_t level) {
    const std::size_t index = nodes.size();
    TreeNode node;
    node.kind = in.take<NodeKind>();
    node.first_leaf = leaf_count;
    node.key = key;
    nodes.emplace_back();
    if (node.kind > NodeKind::kCustomDict) throw_malformed("a container's kind is unknown");
    if (node.kind == NodeKind::kArguments && index > 0) throw_malformed("arguments are nested");
    if (node.kind == NodeKind::kLeaf) {
      check_leaf_count(++leaf_count, max_leaves);
    } else {
      if (node.kind != NodeKind::kArguments) {
        depth = std::max(depth, ++level);
        check_leaf_count(++container_count, max_leaves);
      }
      // One more than any limit, since batching wraps plain leaves in an Each.
      if (level > kMaxDepth + 1) throw_malformed("it is too deep");
      node.arity = in.take_length();
      check_leaf_count(node.arity / 2, max_leaves);  // Half its children are of one sort.
      // Growing by doubling would hold a long list's nodes twice.
      if (node.arity > nodes.capacity()) nodes.reserve(nodes.size() + node.arity + node.arity / 64);
      if (has_type(node.kind)) {
        node.type_name = in.take_string();
        node.context = in.take_string();
      }
      for (std::size_t i = 0; i < node.arity; ++i) {
        parse_node(in, has_keys(node.kind) ? in.take_string() : std::string_view(), level);
      }
    }
    node.end = nodes.size();
    nodes[index] = node;
  }

  // Only batching needs it.
  const Sorted& sorted() const {
    std::call_once(sorted_once, [this] {
      sort_node(0);
      sorted_form.hash = std::hash<std::string>{}(sorted_form.bytes);
    });
    return sorted_form;
  }

  void sort_node(std::size_t index) const {
    const TreeNode& node = nodes[index];
    put(sorted_form.bytes, node.kind);
    put_count(sorted_form.bytes, node.arity);
    for (const std::string_view text : {node.key, node.type_name, node.context}) {
      put_string(sorted_form.bytes, text);
    }
    if (node.kind == NodeKind::kLeaf) sorted_form.leaves.push_back(node.first_leaf);
    for (const std::size_t child : sorted_children(nodes, index)) sort_node(child);
  }

  const std::string bytes;
  const std::size_t max_leaves;
  std::vector<TreeNode> nodes;
  std::size_t leaf_count = 0;
  std::size_t container_count = 0;
  std::size_t depth = 0;
  mutable std::once_flag sorted_once;
  mutable Sorted sorted_form;
};

// The commonest structure is never freed, so its copies need not be counted.
Structure::Structure() {
  static const Parsed* const lone_leaf = new Parsed({&kLoneLeaf, 1}, kAnyLeaves);
  parsed_ = {std::shared_ptr<void>(), lone_leaf};
}

Structure Structure::parse(std::string_view bytes, std::size_t max_leaves) {
  constexpr std::size_t kLargestRemembered = 16 << 10;
  if (bytes == std::string_view(&kLoneLeaf, 1) && max_leaves > 0) return {};
  const auto parse_anew = [&] { return std::make_shared<const Parsed>(bytes, max_leaves); };
  if (bytes.size() > kLargestRemembered) return Structure(parse_anew());

  // Trees such as a peer's statistics are large and seldom repeat, so slots alone are no bound.
  constexpr std::size_t kMostNodesRemembered = 32 << 10;
  struct Recent {
    void forget(std::size_t index) {
      if (const auto parsed = std::move(slots[index])) nodes -= parsed->nodes.capacity();
    }

    std::array<std::shared_ptr<const Parsed>, 128> slots;
    std::size_t last = 0;
    std::size_t nodes = 0;
  };
  thread_local Recent recent;
  auto& [slots, last, nodes] = recent;
  const auto holds = [bytes](const auto& slot) { return slot && slot->bytes == bytes; };
  if (!holds(slots[last])) {
    last = std::hash<std::string_view>{}(bytes) % slots.size();
    if (!holds(slots[last])) {
      std::shared_ptr<const Parsed> parsed = parse_anew();
      recent.forget(last);
      nodes += parsed->nodes.capacity();
      for (std::size_t i = 1; nodes > kMostNodesRemembered && i < slots.size(); ++i) {
        recent.forget((last + i) % slots.size());
      }
      slots[last] = std::move(parsed);
    }
  }
  check_leaf_count(std::max(slots[last]->leaf_count, slots[last]->container_count), max_leaves);
  return Structure(slots[last]);
}

std::string_view Structure::bytes() const { return parsed_->bytes; }
std::span<const TreeNode> Structure::nodes() const { return parsed_->nodes; }
std::size_t Structure::leaf_count() const { return parsed_->leaf_count; }
std::size_t Structure::depth() const { return parsed_->depth; }
std::size_t Structure::sorted_hash() const { return parsed_->sorted().hash; }
std::span<const std::size_t> Structure::sorted_leaves() const { return parsed_->sorted().leaves; }

bool Structure::operator==(const Structure& other) const {
  return parsed_ == other.parsed_ || bytes() == other.bytes();
}

bool Structure::matches(const Structure& other) const {
  return *this == other || parsed_->sorted().bytes == other.parsed_->sorted().bytes;
}

std::string Structure::node_path(std::size_t node) const {
  const std::span<const TreeNode> all = nodes();
  std::string path;
  for (std::size_t at = 0; at != node;) {
    std::size_t position = 0;
    for (++at; all[at].end <= node; at = all[at].end) ++position;
    path = child_path(path, all[at].key, position);
  }
  return path;
}

std::string Structure::leaf_path(std::size_t leaf) const {
  const auto found = std::ranges::find_if(nodes(), [leaf](const TreeNode& node) {
    return node.kind == NodeKind::kLeaf && node.first_leaf == leaf;
  });
  return node_path(found - nodes().begin());
}

namespace {

std::optional<std::string> find_difference(const Structure& ours, std::size_t a,
                                           const Structure& theirs, std::size_t b) {
  const TreeNode& expected = ours.nodes()[a];
  const TreeNode& came = theirs.nodes()[b];
  if (expected.kind != came.kind || expected.type_name != came.type_name ||
      (!has_keys(expected.kind) && expected.arity != came.arity)) {
    return fmt::format("at {}: expected {}, but got {}", quote_path(ours.node_path(a)),
                       describe(expected), describe(came));
  }
  if (expected.context != came.context) {
    return fmt::format("at {}: the contexts of the two {} differ", quote_path(ours.node_path(a)),
                       expected.type_name);
  }
  const std::vector<std::size_t> left = sorted_children(ours.nodes(), a);
  const std::vector<std::size_t> right = sorted_children(theirs.nodes(), b);
  for (std::size_t i = 0; i < std::max(left.size(), right.size()); ++i) {
    if (i == right.size() ||
        (i < left.size() && ours.nodes()[left[i]].key < theirs.nodes()[right[i]].key)) {
      return fmt::format("at {}: expected this key, but it is missing",
                         quote_path(ours.node_path(left[i])));
    }
    if (i == left.size() || ours.nodes()[left[i]].key != theirs.nodes()[right[i]].key) {
      return fmt::format("at {}: expected no such key", quote_path(theirs.node_path(right[i])));
    }
    if (auto found = find_difference(ours, left[i], theirs, right[i])) return found;
  }
  return std::nullopt;
}

}  // namespace

std::string Structure::difference(const Structure& other) const {
  return find_difference(*this, 0, other, 0).value_or("nowhere");
}

std::string child_path(std::string_view path, std::string_view key, std::size_t position) {
  return fmt::format("{}{}{}", path, path.empty() ? "" : ".",
                     key.empty() ? std::to_string(position) : describe_key(key));
}

std::string quote_path(std::string_view path) {
  return path.empty() ? "the root" : fmt::format("'{}'", path);
}

}  // namespace oxcart
