#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "oxcart/tree/detail/structure.h"

// The containers that Python opens and builds, by their names in `oxcart._trees.containers.Kind`.

namespace oxcart::python {

struct NamedNodeKind {
  std::string_view name;
  NodeKind kind;
};

inline constexpr auto kNamedNodeKinds = std::to_array<NamedNodeKind>({
    {"custom list", NodeKind::kCustomList},
    {"dict", NodeKind::kDict},
    {"ordered dict", NodeKind::kOrderedDict},
    {"namedtuple", NodeKind::kNamedTuple},
    {"dataclass", NodeKind::kDataclass},
    {"custom dict", NodeKind::kCustomDict},
});

inline NodeKind node_kind_named(std::string_view name) {
  return std::ranges::find(kNamedNodeKinds, name, &NamedNodeKind::name)->kind;
}

inline std::string_view name_of_node_kind(NodeKind kind) {
  return std::ranges::find(kNamedNodeKinds, kind, &NamedNodeKind::kind)->name;
}

}  // namespace oxcart::python
