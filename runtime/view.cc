#include "runtime/view.h"

#include <utility>

namespace lowtide::core {

bool IsPlain(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kPlainKeys(
      {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCPU,
       c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
       c10::DispatchKey::ADInplaceOrView});
  return tensor.defined() && (tensor.key_set().raw_repr() & ~kPlainKeys.raw_repr()) == 0 &&
         tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

const at::TensorBase* TrainedLeaf(const at::TensorBase& tensor) {
  if (!tensor.requires_grad()) return nullptr;
  // Any view that is made with grad mode off passes for a leaf, so it is the base that tells.
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  if (!base.is_leaf()) return nullptr;
  if (base.requires_grad()) return &base;
  return tensor.is_leaf() ? &tensor : nullptr;
}

View::View(const at::TensorBase& tensor)
    : sizes(tensor.sizes()),
      strides(tensor.strides()),
      offset(tensor.storage_offset()),
      dtype(tensor.dtype()) {}

at::Tensor View::Over(c10::Storage storage) const {
  const c10::DispatchKeySet keys(storage.device_type() == c10::kCPU ? c10::DispatchKey::CPU
                                                                    : c10::DispatchKey::CUDA);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor View::Over(c10::Storage storage, const c10::VariableVersion& version_counter) const {
  at::Tensor tensor = Over(std::move(storage));
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->set_version_counter(version_counter);
  return tensor;
}

}  // namespace lowtide::core
