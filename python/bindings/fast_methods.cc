#include "fast_methods.h"

#include <fmt/format.h>

namespace oxcart::python {

py::handle CallArguments::only(const char* function, const char* parameter,
                               bool is_optional) const {
  const std::size_t count = positional.size() + named.size();
  if (count == 0 && is_optional) return {};
  if (count == 1 && named.empty()) return positional.front();
  if (count == 1 && PyUnicode_CompareWithASCIIString(names.front(), parameter) == 0) {
    return named.front();
  }
  throw py::type_error(fmt::format("{}() takes one argument, '{}'", function, parameter));
}

}  // namespace oxcart::python
