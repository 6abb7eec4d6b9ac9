#include "functions/binder.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "oxcart/rpc/error.h"

namespace oxcart {

std::shared_ptr<const Binding> Binder::bind(Tree& arguments) {
  constexpr std::size_t kMostKnown = 64;
  auto found = known_.find(arguments.structure.bytes());
  if (found == known_.end()) {
    if (known_.size() == kMostKnown) known_.clear();
    const auto binding = std::make_shared<const Binding>(work_out(arguments.structure));
    found = known_.emplace(binding->source.bytes(), binding).first;
  }
  const Binding& binding = *found->second;
  arguments.structure = binding.bound;
  arguments.leaves.insert(arguments.leaves.end(), binding.defaults.begin(), binding.defaults.end());
  return found->second;
}

Binding Binder::work_out(const Structure& source) const {
  const auto type_error = [this](const std::string& text) {
    return rpc::Error::remote("TypeError", fmt::format("{}() {}", function_, text), {});
  };
  const std::span<const Node> nodes = source.nodes();
  std::vector<std::size_t> children;
  std::size_t given = 0;  // Positional arguments, which come first.
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    if (given == children.size() && nodes[child].key == int_literal(std::ssize(children))) ++given;
    children.push_back(child);
  }
  const std::size_t named = std::min(given, signature_.positional.size());
  if (given > named && signature_.rest.empty()) {
    throw type_error(fmt::format("takes {} positional arguments but {} were given", named, given));
  }

  // Each parameter's key, and the range of `children` that it takes.
  struct Slot {
    std::string key;
    std::span<const std::size_t> children;
    bool is_rest = false;
  };
  const std::span<const std::size_t> all = children;
  std::vector<Slot> slots;
  slots.reserve(all.size() + signature_.defaults.size());
  for (std::size_t i = 0; i < named; ++i) {
    slots.push_back({string_literal(signature_.positional[i]), all.subspan(i, 1)});
  }
  if (given > named) {
    slots.push_back({string_literal(signature_.rest), all.subspan(named, given - named), true});
  }
  std::set<std::string> keys;
  for (std::size_t i = given; i < all.size(); ++i) {
    slots.push_back({std::string(nodes[all[i]].key), all.subspan(i, 1)});
    if (slots.back().key == string_literal(signature_.rest)) {
      throw type_error(fmt::format("got an unexpected keyword argument '{}'", signature_.rest));
    }
  }
  for (const Slot& slot : slots) {
    if (!keys.insert(slot.key).second) {
      throw type_error(
          fmt::format("got multiple values for argument '{}'", describe_key(slot.key)));
    }
  }
  std::vector<Value> defaults;
  for (const auto& [name, value] : signature_.defaults) {
    if (keys.contains(string_literal(name))) continue;
    slots.push_back({string_literal(name), {}});
    defaults.push_back(value);
  }

  // Only the structure is wanted, so the leaves are placeholders.
  TreeBuilder out;
  const auto placeholder = [&](std::size_t node) {
    if (nodes[node].kind == NodeKind::kLeaf) out.leaf({});
    return nodes[node].kind == NodeKind::kLeaf;
  };
  out.open(NodeKind::kArguments, slots.size());
  for (const Slot& slot : slots) {
    out.key(slot.key);
    if (slot.is_rest) out.open(NodeKind::kTuple, slot.children.size());
    if (slot.children.empty()) out.leaf({});
    for (const std::size_t child : slot.children) out.rebuild(source, child, placeholder);
  }
  const Structure bound = std::move(out).finish().structure;
  return {source, bound, std::move(defaults), values_.resolve(bound)};
}

}  // namespace oxcart
