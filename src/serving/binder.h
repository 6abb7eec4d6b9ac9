#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/collation.h"
#include "oxcart/batching/rule_paths.h"
#include "oxcart/definition.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// What arguments of one structure become once they are named.
struct Binding {
  Structure source;
  Structure bound;
  std::vector<Value> fallbacks;  ///< They follow the caller's leaves, whose order is unchanged.
  std::vector<LeafRule> rules;   ///< For each leaf of `bound`.
  std::vector<RulePath> missing_paths{};
};

/// Names the arguments of calls by a signature. Any thread may use it.
class Binder {
 public:
  /// All three must outlive it.
  Binder(const std::string& function, const Signature& signature, const Batching& batching)
      : function_(function), signature_(signature), batching_(batching) {}

  /// Rewrites `arguments` in place, with tensors for the lists of numbers that are to be padded, or
  /// are given for a tensor. Throws a remote `TypeError` if they do not suit the signature, and
  /// `BatchError` if they lack a path of the rules.
  std::shared_ptr<const Binding> bind(Tree& arguments);

 private:
  std::shared_ptr<const Binding> binding_for(const Structure& source);
  bool make_tensors(Tree& arguments) const;
  bool wants_tensor(const Tree& arguments, std::size_t child) const;
  Binding work_out(const Structure& source) const;
  bool is_left_out(std::string_view path, const std::set<std::string>& given) const;
  std::string keyword_name(std::string_view key) const;
  [[noreturn]] void refuse(std::string_view why) const;

  const std::string& function_;
  const Signature& signature_;
  const Batching& batching_;
  const bool takes_tensors_ = std::ranges::any_of(signature_.parameters, &Parameter::is_tensor);
  Mutex mutex_;  // No other lock is taken under it.
  // The keys point into the bindings.
  std::unordered_map<std::string_view, std::shared_ptr<const Binding>> known_
      OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
