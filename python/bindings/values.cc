#include "values.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "gil.h"
#include "oxcart/base/cases.h"
#include "oxcart/tree/detail/structure.h"
#include "package.h"

namespace oxcart::python {
namespace {

using py::literals::operator""_a;

Value to_integer(py::handle object) {
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow == 0) return number;
  const auto length = object.attr("bit_length")().cast<std::size_t>() / 8 + 1;
  return BigInt{py::bytes(object.attr("to_bytes")(length, "little", "signed"_a = true))};
}

// Lone surrogates pass, since file names can hold them.
std::string to_string(py::handle text) {
  if (const std::optional<std::string_view> ascii = as_ascii(text)) return std::string(*ascii);
  return py::bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass")));
}

py::object take_literal(ByteReader& in, std::size_t depth);

py::object whole_literal(std::string_view literal, std::size_t depth) {
  ByteReader in(literal);
  py::object object = take_literal(in, depth);
  if (in.left() != 0) throw_malformed("bytes follow a literal");
  return object;
}

py::object build_typed_value(std::string_view type_name, std::string_view literal,
                             std::size_t depth) {
  return call(package().build_value, type_name, whole_literal(literal, depth));
}

// The items are sorted, so that equal sets have equal bytes.
void put_set(std::string& out, py::handle set, std::size_t max_depth) {
  std::vector<std::string> items;
  for (const py::handle item : set) put_literal(items.emplace_back(), item, max_depth);
  std::ranges::sort(items);
  put(out, Tag::kList);
  put_count(out, items.size());
  for (const std::string& item : items) out += item;
}

py::object take_literal(ByteReader& in, std::size_t depth) {
  const auto tag = in.take<Tag>();
  if (tag < Tag::kObject) return from_value(take_value(tag, in));
  if (depth > kMaxDepth) throw_malformed("a literal is too deep");
  if (tag == Tag::kObject) {
    const std::string_view type_name = in.take_string();
    return build_typed_value(type_name, in.take_string(), depth + 1);
  }
  if (tag < Tag::kTuple || tag > Tag::kDict) throw_malformed("a literal's tag is unknown");
  std::uint64_t left = in.take_length();
  if (tag == Tag::kDict) {
    py::dict items;
    for (; left > 0; --left) {
      const py::object key = take_literal(in, depth + 1);
      items[key] = take_literal(in, depth + 1);
    }
    return items;
  }
  py::list items;
  for (; left > 0; --left) items.append(take_literal(in, depth + 1));
  return tag == Tag::kTuple ? py::object(py::tuple(items)) : items;
}

}  // namespace

std::optional<Value> to_value(py::handle object) {
  PyObject* const raw = object.ptr();
  if (raw == Py_None) return std::monostate{};
  if (PyUnicode_CheckExact(raw)) return to_string(object);
  if (PyLong_CheckExact(raw)) return to_integer(object);
  if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyBytes_CheckExact(raw)) return Bytes{py::reinterpret_borrow<py::bytes>(object)};
  if (PyComplex_CheckExact(raw)) {
    return std::complex(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  }
  return std::nullopt;
}

Value to_opaque(py::handle object) {
  return Opaque{std::make_shared<PythonRef>(py::reinterpret_borrow<py::object>(object)),
                &typeid(PythonRef)};
}

std::optional<Value> to_typed_value(py::handle object, std::size_t max_depth) {
  const py::object opened = call(package().open_value, object);
  if (opened.is_none()) return std::nullopt;
  if (max_depth == 0) throw EncodeError("a key or set is nested deeper than max_depth");
  const py::tuple fields = opened;
  const py::object plain = fields[1];
  TypedValue typed{fields[0].cast<std::string>(), {}};
  (typed.is_set() ? put_set : put_literal)(typed.literal, plain, max_depth - 1);
  return typed;
}

py::object from_value(const Value& value) {
  return std::visit<py::object>(
      Cases{
          [](std::monostate) { return py::none(); }, [](bool flag) { return py::bool_(flag); },
          [](std::int64_t number) { return py::int_(number); },
          [](const BigInt& number) {
            return py::int_().attr("from_bytes")(py::bytes(number.bytes), "little",
                                                 "signed"_a = true);
          },
          [](double number) { return py::float_(number); },
          [](std::complex<double> z) { return checked(PyComplex_FromDoubles(z.real(), z.imag())); },
          [](const std::string& text) {
            return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass"));
          },
          [](const Bytes& bytes) { return py::bytes(bytes.bytes); },
          // The decoder has refused it already, unless the peer allows pickle.
          [](const Pickled& object) {
            return call(package().pickle_loads, py::bytes(object.bytes));
          },
          [](const TypedValue& typed) {
            return build_typed_value(typed.type_name, typed.literal, 0);
          },
          [](const Opaque& opaque) {
            return py::reinterpret_borrow<py::object>(
                static_cast<PythonRef*>(opaque.object.get())->get());
          },
          [](const Failure&) -> py::object { throw_malformed("an exception is not a leaf"); }},
      value);
}

void put_literal(std::string& out, py::handle object, std::size_t max_depth) {
  if (const std::optional<Value> value = to_value(object)) return put_value(out, *value);
  if (py::isinstance(object, package().numpy_scalar_type)) {
    // As a key it finds the same entry as the number or string that it holds.
    const py::object item = object.attr("item")();
    const std::optional<Value> value = to_value(item);
    if (value && py::hash(item) == py::hash(object)) return put_value(out, *value);
  }
  PyObject* const raw = object.ptr();
  const bool is_dict = PyDict_CheckExact(raw);
  if (!is_dict && !PyTuple_CheckExact(raw) && !PyList_CheckExact(raw)) {
    if (const auto typed = to_typed_value(object, max_depth)) return put_value(out, *typed);
    throw EncodeError("a key, set or context must be made of plain values, but one holds a " +
                      type_name_of(object));
  }
  if (max_depth == 0) throw EncodeError("a key or context is nested deeper than max_depth");
  const py::tuple items(is_dict ? checked(PyDict_Items(raw))
                                : py::reinterpret_borrow<py::object>(raw));
  put(out, is_dict ? Tag::kDict : PyTuple_Check(raw) ? Tag::kTuple : Tag::kList);
  put_count(out, items.size());
  for (const py::handle item : items) {
    if (is_dict) put_literal(out, PyTuple_GET_ITEM(item.ptr(), 0), max_depth - 1);
    put_literal(out, is_dict ? PyTuple_GET_ITEM(item.ptr(), 1) : item, max_depth - 1);
  }
}

py::object from_literal(std::string_view literal) { return whole_literal(literal, 0); }

py::object from_key(std::string_view literal) {
  struct Known {
    std::string literal;
    py::handle key;  // It is a str, so to release it runs no Python code.
  };
  constexpr std::size_t kLongest = 64;
  static auto& known_keys = *new std::array<Known, 256>;  // The GIL guards it, until the very end.
  if (literal.size() > kLongest || !literal.starts_with(static_cast<char>(Tag::kString))) {
    return from_literal(literal);
  }
  Known& known = known_keys[std::hash<std::string_view>()(literal) % known_keys.size()];
  if (known.literal != literal) {
    py::object key = from_literal(literal);
    known.literal = literal;
    std::exchange(known.key, key.release()).dec_ref();
  }
  return py::reinterpret_borrow<py::object>(known.key);
}

std::string type_name_of(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  const std::string module = py::str(py::getattr(type, "__module__", py::str("builtins")));
  const std::string name = py::str(type.attr("__qualname__"));
  return module == "builtins" ? name : module + "." + name;
}

}  // namespace oxcart::python
