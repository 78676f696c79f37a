// All that the runtime asks of a call's arguments, from one walk over them.

#ifndef LOWTIDE_RUNTIME_OPERANDS_H_
#define LOWTIDE_RUNTIME_OPERANDS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/rerun/tracked.h"
#include "runtime/signature.h"

namespace lowtide::core {

// One storage on the device, however many arguments look at it.
struct Operand {
  const at::Tensor* tensor = nullptr;  // The first of them, until the kernel runs.
  const c10::StorageImpl* storage = nullptr;
  bool input = false;  // Not only a shape, or statistics that the op updates.
  bool written = false;
  bool wanted = false;  // The kernel reads enough of it to be worth bringing to the device.

  // For the follower to fill in.
  BufferPtr buffer;
  TrackedPtr value;
  bool at_home = false;  // The kernel gets it on the host.
};

struct Operands {
  Operands(const Call& call, c10::Device device, bool backward);

  absl::InlinedVector<Operand, 4> list;
  Signature signature;
  bool touches_device = false;
  bool all_plain = true;  // Whether each of its tensors is plain, or a wrapped number.
  bool requires_grad = false;
  // It looks up a few rows of a table, wherever that is. A rerun would bring all of it.
  bool samples = false;
  bool grows_empty = false;  // It writes to a tensor that has no bytes yet.
  std::optional<c10::Device> other_device;
};

// Whether it has bytes of its own on the device.
inline bool HasBytesOn(const at::TensorBase& tensor, c10::Device device) {
  return tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.device() == device && !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
         !tensor.key_set().has_any(c10::functorch_transforms_ks) && tensor.storage().nbytes() > 0;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_OPERANDS_H_
