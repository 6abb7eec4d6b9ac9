#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <string_view>

#include "oxcart/tree/detail/value.h"

// Plain values, and the literals that are made of them.

namespace oxcart::python {

namespace py = pybind11;

/// Nothing unless it is exactly a str, of ASCII.
inline std::optional<std::string_view> as_ascii(py::handle object) {
  if (!PyUnicode_CheckExact(object.ptr()) || !PyUnicode_IS_ASCII(object.ptr())) return std::nullopt;
  return std::string_view(static_cast<const char*>(PyUnicode_DATA(object.ptr())),
                          PyUnicode_GET_LENGTH(object.ptr()));
}

/// Nothing unless the object's type is exactly a plain one, so that no subclass loses its type.
std::optional<Value> to_value(py::handle object);
/// Nothing unless the object is of one of the other types of value, such as an enum or a set.
std::optional<Value> to_typed_value(py::handle object, std::size_t max_depth);
/// For an object that a state keeps as it is.
Value to_opaque(py::handle object);
py::object from_value(const Value& value);

/// Throws `EncodeError` for what is no literal, or is nested more than `max_depth` deep.
void put_literal(std::string& out, py::handle object, std::size_t max_depth);
py::object from_literal(std::string_view literal);
/// Like `from_literal`, for a key. It remembers short strings, since the same ones come in each
/// call.
py::object from_key(std::string_view literal);

/// Like "fractions.Fraction", or "object" for a built-in type.
std::string type_name_of(py::handle object);

}  // namespace oxcart::python
