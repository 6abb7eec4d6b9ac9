#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace oxcart {

/// The values are part of the wire format.
enum class NodeKind : std::uint8_t {
  kLeaf,
  kList,
  kTuple,
  kEach,        ///< A list with one item per call, or per item of a batch.
  kCustomList,  ///< A registered container whose children have positions.
  // The children of these have keys.
  kDict,
  kOrderedDict,
  kArguments,  ///< Of a call: integer keys for positions, string keys for names.
  kNamedTuple,
  kDataclass,
  kCustomDict,
};

constexpr bool has_keys(NodeKind kind) { return kind >= NodeKind::kDict; }
constexpr bool has_type(NodeKind kind) {
  return kind == NodeKind::kCustomList || kind >= NodeKind::kNamedTuple;
}

/// The type of the `kCustomList` that is a Same. It has one child.
inline constexpr std::string_view kSameTypeName = "oxcart:Same";

/// Trees are walked by recursion, so no limit may be set above this.
inline constexpr std::size_t kMaxDepth = 500;
inline constexpr std::size_t kAnyLeaves = ~std::size_t{0} / 2;

/// Throws `EncodeError` if a tree of so many leaves, or containers, is past `max_leaves`.
void check_leaf_count(std::size_t count, std::size_t max_leaves);

struct TreeNode {
  NodeKind kind = NodeKind::kLeaf;
  std::size_t arity = 0;
  std::size_t end = 0;         ///< The index of the node after this one's subtree.
  std::size_t first_leaf = 0;  ///< The number of leaves before this node.
  std::string_view key;        ///< A literal, if the parent has keys.
  std::string_view type_name;  ///< "module:qualified.name".
  std::string_view context;    ///< A literal that a registered container needs to be rebuilt.
};

inline bool is_same_node(const TreeNode& node) {
  return node.kind == NodeKind::kCustomList && node.arity == 1 && node.type_name == kSameTypeName;
}

/// A tree without its leaves: its nodes in pre-order. It is immutable, and cheap to copy.
class Structure {
 public:
  /// A lone leaf.
  Structure();
  /// Throws `EncodeError`, also for more than `max_leaves` leaves or containers. Each thread
  /// remembers what it parsed lately, so a repeat costs a hash at most.
  static Structure parse(std::string_view bytes, std::size_t max_leaves = kAnyLeaves);

  std::string_view bytes() const;
  std::span<const TreeNode> nodes() const;
  std::size_t leaf_count() const;
  /// The containers around the deepest leaf, a call's arguments aside.
  std::size_t depth() const;
  bool operator==(const Structure& other) const;

  // With the children of keyed nodes sorted, structures that differ only in key order are alike.
  bool matches(const Structure& other) const;
  std::size_t sorted_hash() const;
  /// The leaves' indices in that order. Two structures that match pair their leaves through it.
  std::span<const std::size_t> sorted_leaves() const;

  /// Like "obs.frames.0". It takes linear time at worst, so it is meant for messages.
  std::string node_path(std::size_t node) const;
  std::string leaf_path(std::size_t leaf) const;
  /// Says where `other`, which does not match, first departs from this structure.
  std::string difference(const Structure& other) const;

 private:
  struct Parsed;
  explicit Structure(std::shared_ptr<const Parsed> parsed) : parsed_(std::move(parsed)) {}

  std::shared_ptr<const Parsed> parsed_;
};

/// `path` extended to a child, which has the given key or, if that is empty, position.
std::string child_path(std::string_view path, std::string_view key, std::size_t position);
/// "'obs.x'", or "the root" for an empty path.
std::string quote_path(std::string_view path);

}  // namespace oxcart
