#pragma once

#include <memory>
#include <string>
#include <vector>

#include "oxcart/definition.h"
#include "oxcart/rpc/node.h"
#include "replay/replay_table.h"

namespace oxcart {

/// The functions that serve `table` on `node`, each with `prefix` before its name.
std::vector<Definition> replay_methods(const std::shared_ptr<ReplayTable>& table,
                                       const std::string& prefix, rpc::Node& node);

}  // namespace oxcart
