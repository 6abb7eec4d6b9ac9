#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>

namespace oxcart::python {

namespace py = pybind11;

/// Functions of libtorch's stable C ABI, found in the torch that Python has loaded. They tell what
/// DLPack does not, at a twentieth of the cost of asking through Python.
class TorchAbi {
 public:
  /// Nothing if this torch lacks them, or lays out its Python objects in another way.
  static std::optional<TorchAbi> find(py::handle torch);

  /// Drops autocast's casts, and returns true, unless this torch lacks the means. Without the GIL.
  bool clear_autocast_cache() const {
    if (clear_autocast_cache_ != nullptr) clear_autocast_cache_();
    return clear_autocast_cache_ != nullptr;
  }

  // Each takes a `torch.Tensor`.
  bool is_strided(py::handle tensor) const { return ask(layout_, tensor) == strided_; }
  /// The number of its `c10::ScalarType`.
  std::int32_t dtype(py::handle tensor) const { return ask(dtype_, tensor); }
  /// In elements.
  std::int64_t storage_offset(py::handle tensor) const { return ask(storage_offset_, tensor); }
  /// In bytes. The tensor must have a storage, or torch logs an error.
  std::int64_t storage_size(py::handle tensor) const { return ask(storage_size_, tensor); }
  /// Whether it is a conjugate or negative view. Before 2.16, torch cannot say.
  std::optional<bool> is_lazy_view(py::handle tensor) const {
    if (is_conj_ == nullptr || is_neg_ == nullptr) return std::nullopt;
    return ask(is_conj_, tensor) || ask(is_neg_, tensor);
  }

 private:
  template <typename Answer>
  using Getter = std::int32_t (*)(const void* tensor, Answer* answer);

  /// The ABI's handle is the address of an `at::Tensor`, which follows the object's header.
  static const void* handle_of(py::handle tensor) { return tensor.ptr() + 1; }

  template <typename Answer>
  static Answer ask(Getter<Answer> getter, py::handle tensor) {
    Answer answer{};
    getter(handle_of(tensor), &answer);
    return answer;
  }

  std::int32_t strided_ = 0;
  Getter<std::int32_t> layout_ = nullptr;
  Getter<std::int32_t> dtype_ = nullptr;
  Getter<std::int64_t> storage_offset_ = nullptr;
  Getter<std::int64_t> storage_size_ = nullptr;
  Getter<bool> is_conj_ = nullptr;
  Getter<bool> is_neg_ = nullptr;
  void (*clear_autocast_cache_)() = nullptr;
};

}  // namespace oxcart::python
