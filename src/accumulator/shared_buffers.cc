#include "accumulator/shared_buffers.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "groups/collectives/arithmetic.h"

namespace oxcart {
namespace {

std::optional<Array> find_array(const ArraysByName& arrays, const std::string& name) {
  const auto found = arrays.find(name);
  return found != arrays.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

BufferMeans BufferMeans::of(const ArraysByName& changes, std::int64_t samples) {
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

void SharedBuffers::reset(const ArraysByName& buffers) {
  *this = {};
  for (const auto& [name, buffer] : buffers) agreed_.emplace(name, buffer.clone());
}

bool SharedBuffers::has_changed(const std::string& name, const Array& buffer) const {
  const auto agreed = agreed_.find(name);
  return agreed == agreed_.end() || !are_identical(buffer, agreed->second);
}

ArraysByName SharedBuffers::changes(const ArraysByName& buffers) const {
  ArraysByName changes = newer_;
  for (const auto& [name, buffer] : buffers) {
    if (has_changed(name, buffer)) changes[name] = buffer.to(kCpu);
  }
  return changes;
}

ArraysByName SharedBuffers::contribution(const ArraysByName& buffers) const {
  ArraysByName all = changes(buffers);
  if (!sends_all_) return all;
  for (const auto& [name, buffer] : buffers) {
    if (!all.contains(name)) all.emplace(name, buffer.to(kCpu));
  }
  return all;
}

ArraysByName SharedBuffers::adopt(const ArraysByName& buffers, const ArraysByName& sent,
                                  const BufferMeans& total, std::int64_t samples) {
  newer_.clear();
  sends_all_ = false;
  ArraysByName writes;
  for (const auto& [name, buffer] : buffers) {
    const auto found = total.means.find(name);
    if (found == total.means.end()) continue;
    const std::optional<Array> before = find_array(agreed_, name);
    const std::optional<Array> own = sent.contains(name) ? sent.at(name) : before;
    WeightedMean mean = found->second;
    // The members that did not send it have not changed it.
    if (mean.weight < samples && before) mean.add({samples - mean.weight, dense_on(kCpu, *before)});
    if (!own || !mean.value || total.ragged.contains(name) ||
        ShapeView(mean.value->sizes) != ShapeView(buffer.sizes)) {
      agreed_[name] = buffer.clone();
      continue;
    }
    const Array value = as_type(*mean.value, buffer.dtype.scalar);
    agreed_[name] = value.to(buffer.device);
    if (are_identical(value, *own)) continue;
    if (!are_identical(buffer, *own)) newer_.emplace(name, buffer.to(kCpu));
    writes.emplace(name, agreed_[name]);
  }
  return writes;
}

bool SharedBuffers::has_overflowed(const ArraysByName& buffers) const {
  return std::ranges::any_of(buffers, [this](const auto& each) {
    const auto& [name, buffer] = each;
    return is_inexact(buffer) && has_changed(name, buffer) && !are_finite({&buffer, 1});
  });
}

ArraysByName values_to_write(const ArraysByName& buffers, const ArraysByName& values) {
  ArraysByName writes;
  for (const auto& [name, value] : values) {
    const auto buffer = buffers.find(name);
    if (buffer != buffers.end() && ShapeView(buffer->second.sizes) == ShapeView(value.sizes) &&
        !are_identical(buffer->second, value)) {
      writes.emplace(name, value);
    }
  }
  return writes;
}

}  // namespace oxcart
