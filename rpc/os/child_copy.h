#pragma once

#include <cstring>
#include <span>
#include <tuple>

#include "oxcart/base/mapping.h"

namespace oxcart::rpc {

/// Gives a forked child its own copy of parts of a shared mapping, at the same addresses. The child
/// cannot make it: by the time it runs, the parent may have changed them. One sparse mapping serves
/// all the parts, since a process may have only so many.
class ChildCopy {
 public:
  /// Before the fork. `pages` span all the parts. Returns false if there is no memory for it.
  bool begin(std::span<char> pages) {
    original_ = pages.data();
    copy_ = Mapping::anonymous(pages.size());
    return static_cast<bool>(copy_);
  }
  void add(std::span<const char> part) {
    std::memcpy(copy_.pages().data() + (part.data() - original_), part.data(), part.size());
  }

  // After the fork. They do nothing without a copy.
  void drop_in_parent() { copy_ = {}; }
  void use_in_child() {
    if (copy_) std::ignore = copy_.move_over(original_);
    copy_ = {};
  }

 private:
  char* original_ = nullptr;
  Mapping copy_;
};

}  // namespace oxcart::rpc
