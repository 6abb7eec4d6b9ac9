#include "oxcart/gift.h"

#include <fmt/format.h>

#include <stdexcept>

#include "gifts/allocation.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

Allocation* allocation_of(const at::TensorBase& tensor) {
  try {
    return tensor.has_storage() ? Allocation::of(buffer_of(tensor.storage())) : nullptr;
  } catch (const c10::Error& error) {  // It has been given already.
    throw std::invalid_argument(error.what_without_backtrace());
  }
}

// A view could be made to throw like the tensor, but not the raw pointer of an array. One from
// `numpy` holds the storage, and one from DLPack holds the tensor itself.
bool has_aliases(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  const bool has_python_object =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  // The storage has one reference to the buffer, and this function makes another.
  return tensor.use_count() > 1 || buffer_of(storage).use_count() > 2 ||
         storage.use_count() > (has_python_object ? 2 : 1);
}

}  // namespace

Gift give(const at::TensorBase& tensor) {
  Allocation* const allocation = allocation_of(tensor);
  if (allocation == nullptr) {
    throw std::invalid_argument(
        "only a tensor from a peer's allocate can be given; pass any other as it is");
  }
  if (allocation->is_inherited()) {
    throw std::invalid_argument("this tensor was allocated before a fork; allocate another");
  }
  if (tensor.is_view() || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg() ||
      tensor.nbytes() != allocation->block.size) {
    throw std::invalid_argument("give takes the whole tensor that allocate returned, not a view");
  }
  if (has_aliases(tensor)) {
    throw std::invalid_argument(
        "a view, array or other handle of this tensor is still alive, and could change it after it "
        "is given; delete those first");
  }
  auto owned = Allocation::State::kOwned;
  if (!allocation->state.compare_exchange_strong(owned, Allocation::State::kGiven)) {
    throw std::invalid_argument("this tensor has been given already");
  }

  c10::StorageImpl& emptied = *tensor.storage().unsafeGetStorageImpl();
  Buffer buffer = buffer_of(tensor.storage());
  emptied.set_data_ptr({nullptr, c10::kCPU});
  emptied.release_data_and_set_meta_custom_data_ptr_error_msg_(
      fmt::format("this tensor has been given to '{}'; allocate another", allocation->to));
  const DType dtype = dtype_of(tensor.scalar_type());
  return Gift(tensor_of(Array::in(ArrayKind::kTensor, dtype, tensor.sizes(), std::move(buffer))));
}

}  // namespace oxcart
