// Tensors as windows on storages.

#ifndef LOWTIDE_RUNTIME_VIEW_H_
#define LOWTIDE_RUNTIME_VIEW_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

#include <cstdint>

namespace lowtide::core {

// Whether the tensor is nothing but a window on a storage. Others (sparse, quantized, nested,
// subclasses, lazily conjugated) are left alone.
bool IsPlain(const at::TensorBase& tensor);

// The leaf that requires grad which `tensor` is, or is a view of; or null.
const at::TensorBase* TrainedLeaf(const at::TensorBase& tensor);

// How a plain tensor looks at its storage.
struct View {
  View() = default;
  explicit View(const at::TensorBase& tensor);

  at::Tensor Over(c10::Storage storage) const;
  at::Tensor Over(c10::Storage storage, const c10::VariableVersion& version_counter) const;
  bool operator==(const View&) const = default;

  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;
  caffe2::TypeMeta dtype;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_VIEW_H_
