#include "oxcart/batching/staging.h"

#include <algorithm>
#include <exception>
#include <map>
#include <span>
#include <utility>

#include "oxcart/base/scope_exit.h"
#include "oxcart/batching/copy_plan.h"
#include "ragged/padded_node.h"

namespace oxcart {
namespace {

template <typename AnyLeaf, typename Visit>
void for_each_array(AnyLeaf& leaf, const Visit& visit) {
  if (auto* array = std::get_if<Array>(&leaf)) visit(*array);
  if (auto* composite = std::get_if<Composite>(&leaf))
    std::ranges::for_each(composite->parts, visit);
}

// Indices and offsets are validated on the host, when the tensor is composed, and go to the device
// only then. A validation that failed on a GPU would end its context.
std::span<Array> arrays_to_upload(Leaf& leaf) {
  if (auto* array = std::get_if<Array>(&leaf)) return {array, 1};
  auto& composite = std::get<Composite>(leaf);
  const std::span<Array> parts = composite.parts;
  if (parts.empty() || composite.kind == CompositeKind::kNested) return parts;
  return composite.kind == CompositeKind::kJagged ? parts.first(1) : parts.last(1);
}

// Sizes are read by the host, and a GPU has no use for the rest.
std::vector<bool> leaves_that_stay(const Tree& tree) {
  std::vector<bool> stays;
  stays.reserve(tree.leaves.size());
  for (const Leaf& leaf : tree.leaves) {
    const auto* array = std::get_if<Array>(&leaf);
    const auto* composite = std::get_if<Composite>(&leaf);
    stays.push_back(array != nullptr
                        ? array->kind == ArrayKind::kBatchSize || !array->dtype.numpy.empty()
                        : composite == nullptr || composite->kind == CompositeKind::kQuantized);
  }
  for (const TreeNode& node : tree.structure.nodes()) {
    if (is_padded_node(node, tree.structure)) stays[node.first_leaf + kPaddedSizes] = true;
  }
  return stays;
}

// Points contiguous arrays at their copies.
void replace(std::span<Array* const> arrays, std::vector<Buffer> copies, ArrayDevice device) {
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    Array& array = *arrays[i];
    array = Array::in(array.kind, array.dtype, array.sizes, std::move(copies.at(i)), device);
  }
}

Transfer queue_download(const Tree& tree, bool copy_host_arrays) {
  Transfer transfer{tree};
  std::map<int, std::vector<Array*>> by_device;
  for (Leaf& leaf : transfer.tree.leaves) {
    for_each_array(leaf, [&](Array& array) {
      if (!array.device.is_cpu()) {
        by_device[array.device.index()].push_back(&array);
      } else if (copy_host_arrays) {
        array = array.clone();
      }
    });
  }
  for (const auto& [index, arrays] : by_device) {
    std::vector<Array> sources;
    sources.reserve(arrays.size());
    for (const Array* array : arrays) {
      sources.push_back(array->is_contiguous() ? *array : array->clone());
    }
    Accelerator::Copies copies = Accelerator::get().download(sources, sources.front().device);
    replace(arrays, std::move(copies.targets), kCpu);
    transfer.events.push_back(std::move(copies.event));
  }
  return transfer;
}

}  // namespace

Uploader::Uploader(ArrayDevice device)
    : device_(Accelerator::get().open(device)), buffers_(device_) {}

Uploader::~Uploader() {
  try {
    for (const InFlight& upload : in_flight_) upload.event->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed reads nothing more.
  }
}

Transfer Uploader::start(Tree tree) {
  release_finished();
  const std::vector<bool> stays = leaves_that_stay(tree);
  std::vector<Array*> moving;
  std::vector<Array> sources;
  bool has_device_arrays = false;
  for (std::size_t i = 0; i < stays.size(); ++i) {
    if (stays[i]) continue;
    for (Array& array : arrays_to_upload(tree.leaves[i])) {
      if (!array.device.is_cpu()) {
        has_device_arrays = true;
        continue;
      }
      array.kind = ArrayKind::kTensor;
      moving.push_back(&array);
      sources.push_back(pinned(array));
    }
  }
  Transfer transfer;
  if (!moving.empty()) {
    Accelerator::Copies copies = Accelerator::get().upload(sources, device_);
    replace(moving, std::move(copies.targets), device_);
    transfer.events.push_back(copies.event);
    const Lock lock(mutex_);
    in_flight_.push_back({std::move(copies.event), std::move(sources)});
  }
  if (has_device_arrays) transfer.events.push_back(Accelerator::get().record(device_));
  transfer.tree = std::move(tree);
  return transfer;
}

Array Uploader::pinned(const Array& array) {
  if (array.is_contiguous() && buffers_.has_pinned(array)) return array;
  Array copy = buffers_.allocate(array.kind, array.dtype, array.sizes);
  CopyPlan plan;
  plan.add(copy, array);
  plan.run();
  return copy;
}

// The events are asked with no lock held, since that may take the GIL.
void Uploader::release_finished() {
  std::list<InFlight> uploads;
  {
    const Lock lock(mutex_);
    uploads.swap(in_flight_);
  }
  const ScopeExit put_back([&] {
    const Lock lock(mutex_);
    in_flight_.splice(in_flight_.begin(), uploads);
  });
  while (!uploads.empty() && uploads.front().event->has_passed()) uploads.pop_front();
}

Tree Uploader::receive(Transfer transfer) {
  for (const auto& event : transfer.events) event->hold_current_stream();
  std::vector<Array> arrays;
  for (const Leaf& leaf : transfer.tree.leaves) {
    for_each_array(leaf, [&arrays](const Array& array) { arrays.push_back(array); });
  }
  buffers_.use_on_current_stream(arrays);
  return std::move(transfer.tree);
}

bool is_on_host(const Tree& tree) {
  bool all = true;
  for (const Leaf& leaf : tree.leaves) {
    for_each_array(leaf, [&all](const Array& array) { all &= array.device.is_cpu(); });
  }
  return all;
}

Transfer start_download(const Tree& tree) {
  return queue_download(tree, /*copy_host_arrays=*/true);
}

Tree finish_download(Transfer transfer) {
  for (const auto& event : transfer.events) event->wait();
  return std::move(transfer.tree);
}

Tree download(const Tree& tree) {
  return finish_download(queue_download(tree, /*copy_host_arrays=*/false));
}

}  // namespace oxcart
