#include "oxcart/libtorch/gift.h"

#include <stdexcept>

namespace oxcart {
namespace {

// Empty for a tensor that cannot have come from `allocate`.
Array array_on_storage(const at::TensorBase& tensor) {
  if (!tensor.has_storage() || tensor.is_nested()) return {};
  try {
    return Array::in(ArrayKind::kTensor, dtype_of(tensor.scalar_type()), tensor.sizes(),
                     buffer_of(tensor.storage()));
  } catch (const c10::Error& error) {  // It has been given already.
    throw std::invalid_argument(error.what_without_backtrace());
  }
}

// A view could be made to throw like the tensor, but not the raw pointer of an array. One from
// `numpy` holds the storage, and one from DLPack holds the tensor itself.
bool has_aliases(const at::TensorBase& tensor, const Buffer& buffer) {
  const c10::Storage& storage = tensor.storage();
  const bool has_python_object =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  // The storage has one reference to the buffer, and the caller has another.
  return tensor.use_count() > 1 || buffer.use_count() > 2 ||
         storage.use_count() > (has_python_object ? 2 : 1);
}

}  // namespace

Gift give(const at::TensorBase& tensor) {
  const Array array = array_on_storage(tensor);
  if (!array.buffer) return give(Array());  // That refuses it.
  const bool is_view =
      tensor.is_view() || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg();
  Gift gift = detail::make_gift(array, is_view, has_aliases(tensor, array.buffer));

  c10::StorageImpl& emptied = *tensor.storage().unsafeGetStorageImpl();
  emptied.set_data_ptr({nullptr, c10::kCPU});
  emptied.release_data_and_set_meta_custom_data_ptr_error_msg_(
      "this tensor has been given to '" + detail::recipient_of(gift) + "'; allocate another");
  return gift;
}

}  // namespace oxcart
