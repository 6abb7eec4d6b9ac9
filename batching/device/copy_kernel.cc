#include <stdexcept>
#include <string>

#include "device/copy_table.h"
#include "oxcart/batching/device_copies.h"

namespace oxcart {

const char* CopyKernel::why_unusable(ArrayDevice device) {
  if (launcher_ == nullptr) return "Oxcart was built without nvcc";
  std::atomic<const char*>& verdict = verdicts_.at(device.index());
  if (verdict.load() == nullptr) {
    const char* const error = launcher_->load(device.index());
    verdict.store(error != nullptr ? error : "");
  }
  return *verdict.load() == '\0' ? nullptr : verdict.load();
}

void CopyKernel::run(std::span<const StridedCopy> copies, ArrayDevice device, void* stream,
                     Upload upload) const {
  const CopyTable table(copies);
  const char* error = nullptr;
  if (table.nbytes() <= sizeof(grid::SmallTable)) {
    grid::SmallTable small{};
    table.write(small.bytes);
    error = launcher_->launch(small, table.size(), device.index(), stream);
  } else if (launcher_->is_capturing(device.index(), stream)) {
    throw std::runtime_error("a copy of so many pieces cannot be captured in a CUDA graph");
  } else {
    const Array bytes = Array::empty(ArrayKind::kTensor, DType::of(ElementType::kUInt8),
                                     {static_cast<std::int64_t>(table.nbytes())});
    table.write(bytes.data);
    const Buffer uploaded = upload(bytes);
    error = launcher_->launch(uploaded.data(), table.size(), device.index(), stream);
  }
  if (error != nullptr) {
    throw std::runtime_error(std::string("cannot launch the copy kernel: ") + error);
  }
}

}  // namespace oxcart
