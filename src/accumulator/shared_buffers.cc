#include "accumulator/shared_buffers.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

TensorsByName dense_buffers(const NamedParameters& buffers) {
  TensorsByName dense;
  for (const auto& [name, buffer] : buffers) {
    if (buffer.layout() == c10::kStrided && !buffer.is_nested() && !buffer.is_quantized() &&
        !buffer.is_meta()) {
      dense.emplace(name, buffer);
    }
  }
  return dense;
}

at::Tensor copy_on_cpu(const at::Tensor& tensor) {
  return tensor.to(c10::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

// NaN equals NaN here, or a constant that has one would count as changed at every step.
bool are_equal(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  const at::Tensor other = b.to(a.device());
  if (a.equal(other)) return true;
  const bool has_nan = !a.equal(a);
  return has_nan && widest(a).allclose(widest(other), 0, 0, /*equal_nan=*/true);
}

// It writes only if it must, since a constant may be an expanded view, which cannot be written.
void write_buffer(const at::Tensor& buffer, const at::Tensor& value) {
  if (buffer.sizes() != value.sizes() || are_equal(buffer, value)) return;
  std::optional<c10::InferenceMode> mode;
  if (buffer.is_inference()) mode.emplace();
  buffer.copy_(value);
}

}  // namespace

BufferMeans BufferMeans::of(const TensorsByName& changes, std::int64_t samples) {
  BufferMeans own;
  for (const auto& [name, value] : changes) {
    own.means.emplace(name, samples > 0 ? WeightedMean{samples, value} : WeightedMean{});
  }
  return own;
}

void BufferMeans::add(const BufferMeans& other) {
  ragged.insert(other.ragged.begin(), other.ragged.end());
  for (const auto& [name, mean] : other.means) {
    if (!means[name].add(mean)) ragged.insert(name);
  }
}

void SharedBuffers::reset(const NamedParameters& buffers) {
  *this = {};
  for (const auto& [name, buffer] : dense_buffers(buffers)) agreed_.emplace(name, buffer.clone());
}

bool SharedBuffers::has_changed(const std::string& name, const at::Tensor& buffer) const {
  const auto agreed = agreed_.find(name);
  return agreed == agreed_.end() || !are_equal(buffer, agreed->second);
}

TensorsByName SharedBuffers::changes(const NamedParameters& buffers) const {
  TensorsByName changes = newer_;
  for (const auto& [name, buffer] : dense_buffers(buffers)) {
    if (has_changed(name, buffer)) changes[name] = copy_on_cpu(buffer);
  }
  return changes;
}

TensorsByName SharedBuffers::contribution(const NamedParameters& buffers) const {
  TensorsByName all = changes(buffers);
  if (is_trusted_) return all;
  for (const auto& [name, buffer] : dense_buffers(buffers)) {
    if (!all.contains(name)) all.emplace(name, copy_on_cpu(buffer));
  }
  return all;
}

void SharedBuffers::adopt(const NamedParameters& buffers, const TensorsByName& sent,
                          const BufferMeans& total, std::int64_t samples) {
  newer_.clear();
  is_trusted_ = true;
  for (const auto& [name, buffer] : dense_buffers(buffers)) {
    const auto found = total.means.find(name);
    if (found == total.means.end()) continue;
    at::Tensor& agreed = agreed_[name];
    const at::Tensor own = sent.contains(name) ? sent.at(name) : agreed;
    WeightedMean mean = found->second;
    // The members that did not send it have not changed it.
    if (mean.weight < samples && agreed.defined()) mean.add({samples - mean.weight, agreed.cpu()});
    if (!own.defined() || !mean.value || total.ragged.contains(name) ||
        mean.value->sizes() != buffer.sizes()) {
      agreed = buffer.clone();
      continue;
    }
    agreed = mean.value->to(buffer.options(), /*non_blocking=*/false, /*copy=*/true);
    if (are_equal(agreed, own)) continue;
    if (!are_equal(buffer, own)) newer_.emplace(name, copy_on_cpu(buffer));
    write_buffer(buffer, agreed);
  }
}

bool SharedBuffers::has_overflowed(const NamedParameters& buffers) const {
  return std::ranges::any_of(dense_buffers(buffers), [this](const auto& each) {
    const auto& [name, buffer] = each;
    return is_inexact(buffer) && has_changed(name, buffer) && !are_finite({widest(buffer)});
  });
}

void SharedBuffers::overwrite(const NamedParameters& buffers, const TensorsByName& values) {
  for (const auto& [name, buffer] : dense_buffers(buffers)) {
    if (const auto value = values.find(name); value != values.end()) {
      write_buffer(buffer, value->second);
    }
  }
}

}  // namespace oxcart
