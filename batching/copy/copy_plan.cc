#include "oxcart/batching/copy_plan.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/detail/accelerator.h"

namespace oxcart {

void CopyPlan::add(const Region& target, const Array& source) {
  if (source.device == target.device) return add(target, source.data, source.strides);
  const Array fetched = source.to(target.device);
  fetched_.push_back(fetched.buffer);
  add(target, fetched.data, fetched.strides);
}

void CopyPlan::add(const Region& target, const char* source, ShapeView source_strides) {
  begin_copy(target, source, source_strides);
}

void CopyPlan::fill(const Region& target, const Pattern& pattern) {
  if (Copy* copy = begin_copy(target, nullptr, target.strides)) copy->pattern = pattern;
}

CopyPlan::Copy& CopyPlan::new_device_copy(ArrayDevice device) {
  if (!device_copies_.empty() && device != device_)
    throw std::invalid_argument("a copy plan cannot write to two GPUs");
  device_ = device;
  return device_copies_.emplace_back();
}

// Null if there is nothing to copy.
CopyPlan::Copy* CopyPlan::begin_copy(const Region& target, const char* source,
                                     ShapeView source_strides) {
  std::int64_t bytes = target.itemsize;
  for (const std::int64_t size : target.sizes) bytes *= size;
  if (bytes == 0) return nullptr;

  Copy& copy = new_copy(target.device, bytes);
  copy.target = target.data;
  copy.source = source;
  copy.set_layout(target.sizes, target.strides, source_strides, target.itemsize);
  return &copy;
}

void CopyPlan::expect_runs(std::size_t count, std::int64_t bytes) {
  is_eager_ = copy_threads_for(bytes) == 1;
  if (!is_eager_) copies_.reserve(copies_.size() + count);
}

void CopyPlan::write_run(char* target, const char* source, std::int64_t bytes,
                         const Pattern& pattern) {
  if (source == nullptr) return fill_on_host(target, bytes, pattern);
  std::memcpy(target, source, bytes);
}

void CopyPlan::run() {
  run_on_host(copies(), bytes_);
  copies_.clear();
  bytes_ = 0;
  if (!device_copies_.empty()) Accelerator::get().run(std::exchange(device_copies_, {}), device_);
  fetched_.clear();
}

}  // namespace oxcart
