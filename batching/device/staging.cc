#include "oxcart/batching/staging.h"

#include <algorithm>
#include <exception>
#include <utility>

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
  for (const Node& node : tree.structure.nodes()) {
    if (is_padded_node(node, tree.structure)) stays[node.first_leaf + kPaddedSizes] = true;
  }
  return stays;
}

Transfer queue_download(const Tree& tree, Accelerator& accelerator, bool copy_host_arrays) {
  Transfer transfer{tree};
  std::vector<Device> devices;
  for (Leaf& leaf : transfer.tree.leaves) {
    for_each_array(leaf, [&](Array& array) {
      if (array.device.is_cpu()) {
        if (copy_host_arrays) array = array.clone();
        return;
      }
      if (std::ranges::find(devices, array.device) == devices.end())
        devices.push_back(array.device);
      array = accelerator.download(array);
    });
  }
  for (const Device device : devices) {
    transfer.events.push_back(accelerator.record(Accelerator::Stream::kCurrent, device));
  }
  return transfer;
}

}  // namespace

Uploader::Uploader(std::shared_ptr<Accelerator> accelerator, Device device)
    : accelerator_(std::move(accelerator)),
      device_(accelerator_->open(device)),
      buffers_(accelerator_, device_) {}

Uploader::~Uploader() {
  try {
    for (const InFlight& upload : in_flight_) upload.event->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed reads nothing more.
  }
}

Transfer Uploader::start(Tree tree) {
  const std::vector<bool> stays = leaves_that_stay(tree);
  InFlight upload;
  bool has_device_arrays = false;
  for (std::size_t i = 0; i < stays.size(); ++i) {
    if (stays[i]) continue;
    for_each_array(tree.leaves[i], [&](Array& array) {
      if (!array.device.is_cpu()) {
        has_device_arrays = true;
        return;
      }
      const Array source = pinned(std::move(array));
      upload.sources.push_back(source.buffer);
      array = accelerator_->upload(source, device_);
      array.kind = ArrayKind::kTensor;
    });
  }
  upload.event = accelerator_->record(Accelerator::Stream::kUpload, device_);
  Transfer transfer{std::move(tree), {upload.event}};
  if (has_device_arrays) {
    transfer.events.push_back(accelerator_->record(Accelerator::Stream::kCurrent, device_));
  }

  const std::scoped_lock lock(mutex_);
  in_flight_.push_back(std::move(upload));
  while (!in_flight_.empty() && in_flight_.front().event->has_passed()) in_flight_.pop_front();
  return transfer;
}

Array Uploader::pinned(Array array) {
  if (array.buffer && array.is_contiguous() && accelerator_->is_pinned(array)) return array;
  Array copy = buffers_.allocate(array.kind, array.dtype, array.sizes);
  CopyPlan plan;
  plan.add(copy, array);
  plan.run();
  return copy;
}

Tree Uploader::receive(Transfer transfer) {
  for (const auto& event : transfer.events) event->hold_current_stream();
  for (const Leaf& leaf : transfer.tree.leaves) {
    for_each_array(leaf, [this](const Array& array) { buffers_.use_on_current_stream(array); });
  }
  return std::move(transfer.tree);
}

bool is_on_host(const Tree& tree) {
  bool all = true;
  for (const Leaf& leaf : tree.leaves) {
    for_each_array(leaf, [&all](const Array& array) { all &= array.device.is_cpu(); });
  }
  return all;
}

Transfer start_download(const Tree& tree, Accelerator& accelerator) {
  return queue_download(tree, accelerator, /*copy_host_arrays=*/true);
}

Tree finish_download(Transfer transfer) {
  for (const auto& event : transfer.events) event->wait();
  return std::move(transfer.tree);
}

Tree download(const Tree& tree, Accelerator& accelerator) {
  return finish_download(queue_download(tree, accelerator, /*copy_host_arrays=*/false));
}

}  // namespace oxcart
