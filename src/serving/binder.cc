#include "serving/binder.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "oxcart/batching/ragged_items.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/detail/subtree.h"

namespace oxcart {
namespace {

// A named argument of the handler, and the nodes of the caller's tree that make it up.
struct Slot {
  std::string name;
  std::vector<std::size_t> nodes;  // None for a fallback.
  bool is_rest = false;
};

Structure bound_structure(const Structure& source, const std::vector<Slot>& slots) {
  // Only the structure is wanted, so the leaves are placeholders.
  TreeBuilder out;
  const auto placeholder = [&](std::size_t node) {
    const bool is_leaf = source.nodes()[node].kind == NodeKind::kLeaf;
    if (is_leaf) out.leaf({});
    return is_leaf;
  };
  out.open(NodeKind::kArguments, slots.size());
  for (const Slot& slot : slots) {
    out.key(string_literal(slot.name));
    if (slot.is_rest) out.open(NodeKind::kTuple, slot.nodes.size());
    if (slot.nodes.empty()) out.leaf({});
    for (const std::size_t node : slot.nodes) out.rebuild(source, node, placeholder);
  }
  return std::move(out).finish().structure;
}

}  // namespace

std::shared_ptr<const Binding> Binder::bind(Tree& arguments) {
  std::shared_ptr<const Binding> binding = binding_for(arguments.structure);
  arguments.structure = binding->bound;
  arguments.leaves.insert(arguments.leaves.end(), binding->fallbacks.begin(),
                          binding->fallbacks.end());
  if (!binding->missing_paths.empty()) refuse_missing_paths(arguments, binding->missing_paths);
  std::optional<Tree> converted = with_lists_as_tensors(arguments, binding->rules, batching_.pad);
  if (converted) arguments = std::move(*converted);
  if (!(takes_tensors_ && make_tensors(arguments)) && !converted) return binding;
  return std::make_shared<const Binding>(
      Binding{binding->source,
              arguments.structure,
              {},
              resolve_rules(arguments.structure, batching_.values, batching_.pad)});
}

// Returns whether it made any.
bool Binder::make_tensors(Tree& arguments) const {
  const std::span<const TreeNode> nodes = arguments.structure.nodes();
  std::size_t first = 1;
  while (first < nodes.size() && !wants_tensor(arguments, first)) first = nodes[first].end;
  if (first == nodes.size()) return false;

  TreeBuilder out;
  out.open(nodes.front());
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    out.key(nodes[child].key);
    if (!wants_tensor(arguments, child)) {
      out.copy(arguments, child);
      continue;
    }
    const std::string name = describe_key(nodes[child].key);
    try {
      out.leaf(detail::Subtree(arguments, name, child).to_array());
    } catch (const EncodeError& error) {
      refuse(std::string("argument ") + error.what());
    }
  }
  arguments = std::move(out).finish();
  return true;
}

bool Binder::wants_tensor(const Tree& arguments, std::size_t child) const {
  const TreeNode& node = arguments.structure.nodes()[child];
  if (node.kind == NodeKind::kLeaf) {
    const auto* value = std::get_if<Value>(&arguments.leaves[node.first_leaf]);
    if (value == nullptr || std::holds_alternative<std::monostate>(*value)) return false;
  }
  const auto parameter =
      std::ranges::find(signature_.parameters, describe_key(node.key), &Parameter::name);
  return parameter != signature_.parameters.end() && parameter->is_tensor;
}

std::shared_ptr<const Binding> Binder::binding_for(const Structure& source) {
  constexpr std::size_t kMostKnown = 64;
  const Lock lock(mutex_);
  auto found = known_.find(source.bytes());
  if (found == known_.end()) {
    if (known_.size() == kMostKnown) known_.clear();
    const auto binding = std::make_shared<const Binding>(work_out(source));
    found = known_.emplace(binding->source.bytes(), binding).first;
  }
  return found->second;
}

Binding Binder::work_out(const Structure& source) const {
  const std::span<const TreeNode> nodes = source.nodes();
  std::vector<Slot> slots;
  std::size_t child = 1;
  std::int64_t position = 0;
  const auto at_positional = [&] {
    return child < nodes.size() && nodes[child].key == int_literal(position);
  };
  const auto take = [&] { return std::exchange(child, nodes[child].end); };

  for (const Parameter& parameter : signature_.parameters) {
    if (!parameter.by_position || !at_positional()) continue;
    slots.push_back({parameter.name, {take()}});
    ++position;
  }
  Slot rest{signature_.rest, {}, true};
  for (; at_positional(); ++position) rest.nodes.push_back(take());
  if (!rest.nodes.empty()) {
    if (rest.name.empty()) {
      refuse(
          fmt::format("takes {} positional arguments but {} were given", slots.size(), position));
    }
    slots.push_back(std::move(rest));
  }
  while (child < nodes.size()) slots.push_back({keyword_name(nodes[child].key), {take()}});

  std::set<std::string> given;
  for (const Slot& slot : slots) {
    if (given.insert(slot.name).second) continue;
    refuse(fmt::format("got multiple values for argument '{}'", slot.name));
  }
  std::vector<Value> fallbacks;
  for (const Parameter& parameter : signature_.parameters) {
    if (given.contains(parameter.name)) continue;
    if (parameter.fallback) {
      slots.push_back({parameter.name, {}});
      fallbacks.push_back(*parameter.fallback);
    } else if (parameter.required) {
      refuse(fmt::format("is missing the argument '{}'", parameter.name));
    }
  }
  const Structure bound = bound_structure(source, slots);
  std::vector<RulePath> missing = missing_paths(bound, batching_.values, batching_.pad);
  std::erase_if(missing, [&](const RulePath& rule) { return is_left_out(rule.path, given); });
  return {source, bound, std::move(fallbacks),
          resolve_rules(bound, batching_.values, batching_.pad), std::move(missing)};
}

// Whether `path` starts with an optional parameter that the call does not pass.
bool Binder::is_left_out(std::string_view path, const std::set<std::string>& given) const {
  const std::string name(path.substr(0, path.find('.')));
  const auto& parameters = signature_.parameters;
  return !given.contains(name) &&
         (name == signature_.rest ||
          std::ranges::find(parameters, name, &Parameter::name) != parameters.end());
}

std::string Binder::keyword_name(std::string_view key) const {
  std::string name = describe_key(key);
  if (key != string_literal(name)) throw_malformed("a keyword is not a string");
  const auto parameter = std::ranges::find(signature_.parameters, name, &Parameter::name);
  const bool is_parameter = parameter != signature_.parameters.end();
  if (is_parameter && parameter->by_keyword) return name;
  if (!signature_.takes_other_keywords) {
    refuse(fmt::format("got an unexpected keyword argument '{}'", name));
  }
  // One that has the prefix already gets it again, so that the handler can always strip it.
  const bool clashes = is_parameter || name == signature_.rest || name.starts_with("**");
  return clashes ? "**" + name : name;
}

void Binder::refuse(std::string_view why) const {
  throw rpc::Error::remote("TypeError", fmt::format("{}() {}", function_, why), {});
}

}  // namespace oxcart
