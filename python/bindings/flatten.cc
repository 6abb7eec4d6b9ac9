#include "flatten.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "errors.h"
#include "gil.h"
#include "modes.h"
#include "ndarrays.h"
#include "node_kinds.h"
#include "oxcart/gift.h"
#include "package.h"
#include "tensors.h"
#include "values.h"

namespace oxcart::python {
namespace {

bool is_number(py::handle object) {
  return PyLong_Check(object.ptr()) || PyFloat_Check(object.ptr()) ||
         py::isinstance(object, package().numpy_scalar_type);
}

bool is_text(py::handle object) { return PyUnicode_Check(object.ptr()) != 0; }

// Whether `object` is of a kind, or is lists and tuples of nothing else.
bool holds_only(py::handle object, bool (*is_of_kind)(py::handle), std::size_t depth = 0) {
  if (!PyList_CheckExact(object.ptr()) && !PyTuple_CheckExact(object.ptr()))
    return is_of_kind(object);
  if (depth == kMaxRank) return false;
  for (const py::handle item : object) {
    if (!holds_only(item, is_of_kind, depth + 1)) return false;
  }
  return true;
}

bool is_plain_list(py::handle object) {
  return PyList_CheckExact(object.ptr()) &&
         (holds_only(object, is_number) || holds_only(object, is_text));
}

class Flattener {
 public:
  explicit Flattener(const FlattenRules& rules) : rules_(rules) {}

  template <typename AddRoot>
  Flattened run(const AddRoot& add_root) && {
    try {
      add_root(*this);
      if (rules_.leaves == Leaves::kConverted) check_counts();
    } catch (const std::exception&) {
      throw EncodeError(fmt::format("cannot encode {}: {}", quote_path(path()), current_message()));
    }
    return {std::move(out_).finish(), std::move(owners_), std::move(kept_containers_)};
  }

  void add_arguments(const CallArguments& arguments) {
    const auto& [positional, names, named] = arguments;
    out_.open(NodeKind::kArguments, positional.size() + named.size());
    ++rules_.max_depth;  // They are no level of the user's trees.
    steps_.push_back({Py_None});
    for (std::size_t i = 0; i < positional.size(); ++i) {
      out_.key(int_literal(static_cast<std::int64_t>(i)));
      add_item(i, py::reinterpret_borrow<py::object>(positional[i]));
    }
    for (std::size_t i = 0; i < named.size(); ++i) {
      // The name may be a StrEnum's member.
      add_entry(checked(PyUnicode_FromObject(py::handle(names[i]).ptr())), named[i]);
    }
  }

  void add(py::handle object) {
    if (rules_.leaves != Leaves::kConverted) return add_or_keep(object);
    check_counts();
    ++objects_;
    if (rules_.state != StatePart::kNone && is_in_state() && add_kept_state(object)) return;
    if (std::optional<Value> value = to_value(object)) return out_.leaf(std::move(*value));
    if (add_built_in_container(object)) return;
    if (is_tensor(object) && add_tensor(object)) return;
    if (is_plain_numpy(object)) return add_numpy(object);
    if (is_exactly(object, package().batch_size_type)) return add_batch_size(object);
    if (is_failure(object)) return out_.leaf(Value(to_failure(object)));
    if (py::isinstance<Gift>(object)) return add_gift(object.cast<const Gift&>());
    add_other(object);
  }

 private:
  // A container being walked, and its child at hand. A throw leaves them as they are, for `path`.
  struct Step {
    py::handle container;
    py::object key{};
    std::optional<std::size_t> position{};
  };

  bool is_in_state() const {
    return rules_.state == StatePart::kWhole ||
           (!steps_.empty() && PyTuple_CheckExact(steps_[0].container.ptr()) &&
            steps_[0].position == 0);
  }

  // Returns false if `object` is to be taken apart as usual.
  bool add_kept_state(py::handle object) {
    const bool is_sequence = PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
    const bool holds_objects = rules_.state == StatePart::kFirstObjects;
    if (rules_.state == StatePart::kFirstObject || (holds_objects && !is_sequence)) {
      out_.leaf(to_opaque(object));
      return true;
    }
    if (!holds_objects && !is_exactly(object, package().each_type)) return false;
    const py::tuple items(py::reinterpret_borrow<py::object>(object));
    out_.open(NodeKind::kEach, items.size());
    for (const py::handle item : items) out_.leaf(to_opaque(item));
    return true;
  }

  bool add_built_in_container(py::handle object) {
    if (PyDict_CheckExact(object.ptr())) {
      add_dict(object);
    } else if (PyTuple_CheckExact(object.ptr())) {
      add_sequence(NodeKind::kTuple, object);
    } else if (PyList_CheckExact(object.ptr())) {
      add_sequence(NodeKind::kList, object);
    } else if (is_exactly(object, package().each_type)) {
      add_sequence(NodeKind::kEach, object);
    } else {
      return false;
    }
    return true;
  }

  // Pickle keeps more of an object than any other way, but nothing in a pickle can be split.
  void add_other(py::handle object) {
    const bool prefers_pickle =
        rules_.allow_pickle &&
        (!rules_.is_batched || is_inside(package().each_type) || is_inside(package().same_type));
    const py::object opened = call(package().open_container, object, prefers_pickle);
    if (!opened.is_none()) return add_opened(object, opened);
    const py::object array = call(package().as_numpy, object, rules_.allow_pickle);
    if (!array.is_none()) return add_numpy(array);
    if (prefers_pickle) return add_pickled(object);
    std::optional<Value> typed = to_typed_value(object, rules_.max_depth);
    typed ? out_.leaf(std::move(*typed)) : add_pickled(object);
  }

  void add_or_keep(py::handle object) {
    const bool is_leaf = is_tensor(object) || is_exactly(object, package().each_type) ||
                         is_exactly(object, package().same_type) ||
                         (rules_.leaves == Leaves::kKeptWithPlainLists && is_plain_list(object));
    if (!is_leaf) {
      if (add_built_in_container(object)) return;
      const py::object opened = call(package().open_any_container, object);
      if (!opened.is_none()) return add_opened(object, opened);
    }
    out_.leaf({});
    owners_.push_back(py::reinterpret_borrow<py::object>(object));
  }

  void check_counts() const {
    check_leaf_count(std::max(objects_ - containers_, containers_), rules_.max_leaves);
  }

  void enter(py::handle container) {
    if (steps_.size() == rules_.max_depth) refuse_depth();
    steps_.push_back({container});
    ++containers_;
  }

  [[noreturn]] void refuse_depth() {
    std::set<PyObject*> seen;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      if (seen.insert(steps_[i].container.ptr()).second) continue;
      steps_.resize(i);
      throw EncodeError("the tree is cyclic: this container is inside itself");
    }
    constexpr std::size_t kLongestPath = 8;
    steps_.resize(std::min(steps_.size(), kLongestPath));
    throw EncodeError("what it holds is nested deeper than max_depth");
  }

  std::string literal_of(py::handle key) const {
    std::string literal;
    if (key) put_literal(literal, key, rules_.max_depth);
    return literal;
  }

  std::string path() const {
    std::string path;
    for (const Step& step : steps_) {
      if (step.position) path = child_path(path, literal_of(step.key), *step.position);
    }
    return path;
  }

  // A child is held while it is read: Python code may run, and remove it from its container.
  void add_item(std::size_t position, const py::object& child) {
    steps_.back().position = position;
    add(child);
  }

  void add_entry(py::handle key, py::handle child) {
    const auto kept = py::reinterpret_borrow<py::object>(child);
    Step& step = steps_.back();
    step.position.reset();
    step.key = py::reinterpret_borrow<py::object>(key);
    const std::optional<std::string_view> text = as_ascii(key);
    text ? out_.text_key(*text) : out_.key(literal_of(key));
    add_item(0, kept);
  }

  void check_size(std::size_t now, std::size_t before) {
    if (now == before) return;
    steps_.pop_back();
    throw EncodeError("it changed size while it was read");
  }

  void add_sequence(NodeKind kind, py::handle items) {
    const std::size_t size = PySequence_Fast_GET_SIZE(items.ptr());
    enter(items);
    out_.open(kind, size);
    for (std::size_t i = 0; i < size; ++i) {
      add_item(i, py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), i)));
      check_size(PySequence_Fast_GET_SIZE(items.ptr()), size);
    }
    steps_.pop_back();
  }

  void add_dict(py::handle object) {
    const auto items = py::reinterpret_borrow<py::dict>(object);
    const std::size_t size = items.size();
    enter(items);
    out_.open(NodeKind::kDict, size);
    std::size_t added = 0;
    for (const auto [key, child] : items) {
      if (++added > size) break;
      add_entry(key, child);
    }
    check_size(added, size);
    steps_.pop_back();
  }

  // `opened` is what `open_container` returns.
  void add_opened(py::handle container, const py::tuple& opened) {
    const NodeKind kind = node_kind_named(opened[0].cast<std::string_view>());
    const py::tuple keys = opened[3];
    const py::tuple children = opened[4];
    std::string context;
    put_literal(context, opened[2], rules_.max_depth);
    if (rules_.leaves != Leaves::kConverted && has_type(kind)) {
      kept_containers_.push_back(py::reinterpret_borrow<py::object>(container));
    }
    enter(container);
    out_.open(kind, children.size(), opened[1].cast<std::string>(), context);
    for (std::size_t i = 0; i < children.size(); ++i) {
      has_keys(kind) ? add_entry(keys[i], children[i]) : add_item(i, children[i]);
    }
    steps_.pop_back();
  }

  bool add_tensor(py::handle tensor) {
    // A batch's result is checked for views of one tensor, which copies would hide.
    if (auto array = rules_.is_batched ? to_array_if_plain(tensor) : capture_if_plain(tensor)) {
      prepare_to_copy(*array);
      out_.leaf(std::move(*array));
      return true;
    }
    std::optional<Leaf> leaf = to_leaf(tensor);
    if (leaf) out_.leaf(std::move(*leaf));
    return leaf.has_value();
  }

  // A large copy uses as many threads as torch does now.
  static void prepare_to_copy(const Array& array) {
    constexpr std::size_t kLarge = 1 << 18;
    if (array.nbytes() < kLarge) return;
    if (const TorchApi* const torch = imported_torch()) note_thread_count(*torch);
  }

  void add_numpy(py::handle object) {
    NumpyView view = view_numpy(object);
    prepare_to_copy(view.array);
    out_.leaf(std::move(view.array));
    owners_.push_back(std::move(view.owner));
  }

  void add_gift(const Gift& gift) {
    if (!rules_.allow_gifts) {
      throw EncodeError("a gift can only go in a call, or in an unbatched result");
    }
    out_.leaf(Array(Registered<Gift>::flatten(gift)));
  }

  void add_batch_size(py::handle object) {
    Shape sizes;
    for (const py::handle size : object) sizes.push_back(size.cast<std::int64_t>());
    sizes.push_back(0);
    out_.leaf(Array::over(ArrayKind::kBatchSize, DType::of(ElementType::kUInt8), sizes, nullptr));
  }

  bool is_inside(py::handle type) const {
    return std::ranges::any_of(
        steps_, [type](const Step& step) { return is_exactly(step.container, type); });
  }

  bool is_failure(py::handle object) const {
    return rules_.allow_failures && PyExceptionInstance_Check(object.ptr()) &&
           is_inside(package().each_type);
  }

  void add_pickled(py::handle object) {
    std::string type = type_name_of(object);
    if (PyAsyncGen_CheckExact(object.ptr())) {
      throw EncodeError(
          "it is an async generator; to stream its items, a handler must `yield` them");
    }
    if (PyCoro_CheckExact(object.ptr()) || PyGen_Check(object.ptr())) {
      throw EncodeError("it is a " + type + " that has not run; await it, or make a list of it" +
                        (PyGen_Check(object.ptr())
                             ? ". To stream its items, a handler must `yield from` it"
                             : ""));
    }
    if (!rules_.allow_pickle) {
      const bool holds_objects = is_exactly(object, package().ndarray_type);
      throw EncodeError(fmt::format(
          "its type, {}{}, is neither a container nor a leaf. Convert it, give its class to "
          "oxcart.register, or set allow_pickle=True on both peers",
          type, holds_objects ? " of objects" : ""));
    }
    if (py::isinstance(object, package().mapping_type)) type.insert(0, Pickled::kMappingPrefix);
    out_.leaf(Value(Pickled{std::move(type), py::bytes(call(package().pickle_dumps, object))}));
  }

  FlattenRules rules_;
  TreeBuilder out_;
  std::vector<py::object> owners_;
  std::vector<py::object> kept_containers_;
  InlinedVector<Step, 4> steps_;
  std::size_t objects_ = 0;
  std::size_t containers_ = 0;
};

}  // namespace

Flattened flatten(py::handle object, const FlattenRules& rules) {
  return Flattener(rules).run([&](Flattener& out) { out.add(object); });
}

Tree flatten_to_keep(py::handle object, const FlattenRules& rules) {
  Flattened flattened = flatten(object, rules);
  for (Leaf& leaf : flattened.tree.leaves) {
    if (const auto* array = std::get_if<Array>(&leaf); array && !array->buffer) leaf = clone(leaf);
  }
  return std::move(flattened.tree);
}

Flattened flatten_arguments(const CallArguments& arguments, const FlattenRules& rules) {
  return Flattener(rules).run([&](Flattener& out) { out.add_arguments(arguments); });
}

}  // namespace oxcart::python
