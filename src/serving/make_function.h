#pragma once

#include <memory>

#include "serving/function.h"

namespace oxcart {

/// The kind of function that the options ask for. Throws `std::invalid_argument` if they clash.
std::shared_ptr<Function> make_function(Definition definition, const FunctionHost& host);

}  // namespace oxcart
