#pragma once

#include <string>
#include <vector>

#include "oxcart/definition.h"

namespace oxcart::detail {

struct Names {
  std::string function;
  std::vector<Parameter> parameters;
  bool is_batched;
};

}  // namespace oxcart::detail
