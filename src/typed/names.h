#pragma once

#include <exception>
#include <string>
#include <vector>

#include "oxcart/definition.h"

namespace oxcart::detail {

struct Names {
  std::string function;
  std::vector<Parameter> parameters;
  bool is_batched;
  bool has_state;  ///< It is the first of the parameters.
};

/// What a typed handler has thrown, as its caller should see it.
rpc::Error error_of(const std::exception_ptr& thrown);

}  // namespace oxcart::detail
