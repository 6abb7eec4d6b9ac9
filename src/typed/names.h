#pragma once

#include <string>
#include <vector>

#include "oxcart/definition.h"

namespace oxcart::detail {

struct Names {
  std::string function;
  std::vector<Parameter> parameters;
};

}  // namespace oxcart::detail
