#include "oxcart/gift.h"

#include <fmt/format.h>

#include <stdexcept>

#include "gifts/allocation.h"
#include "oxcart/batching/detail/array.h"

namespace oxcart {
namespace {

Allocation* allocation_of(const at::TensorBase& tensor) {
  try {
    return tensor.has_storage() ? Allocation::of(tensor.storage()) : nullptr;
  } catch (const c10::Error& error) {  // It has been given already.
    throw std::invalid_argument(error.what_without_backtrace());
  }
}

// A view could be made to throw like the tensor, but not the raw pointer of a NumPy array.
bool has_views(const c10::Storage& storage) {
  const bool has_python_object =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return storage.use_count() > (has_python_object ? 2 : 1);
}

}  // namespace

Gift give(const at::TensorBase& tensor) {
  Allocation* const allocation = allocation_of(tensor);
  if (allocation == nullptr) {
    throw std::invalid_argument(
        "only a tensor from a peer's allocate can be given; pass any other as it is");
  }
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg() ||
      tensor.nbytes() != allocation->block.size) {
    throw std::invalid_argument("give takes the whole tensor that allocate returned, not a view");
  }
  if (has_views(tensor.storage())) {
    throw std::invalid_argument(
        "a view or NumPy array of this tensor is still alive, and could change it after it is "
        "given; delete those first");
  }
  auto owned = Allocation::State::kOwned;
  if (!allocation->state.compare_exchange_strong(owned, Allocation::State::kGiven)) {
    throw std::invalid_argument("this tensor has been given already");
  }

  c10::StorageImpl& emptied = *tensor.storage().unsafeGetStorageImpl();
  c10::Storage storage(c10::Storage::use_byte_size_t{}, allocation->block.size,
                       emptied.set_data_ptr({nullptr, c10::kCPU}));
  emptied.release_data_and_set_meta_custom_data_ptr_error_msg_(
      fmt::format("this tensor has been given to '{}'; allocate another", allocation->to));
  const DType dtype = DType::of(tensor.scalar_type());
  return Gift(Array::in(ArrayKind::kTensor, dtype, tensor.sizes(), std::move(storage)).tensor());
}

}  // namespace oxcart
