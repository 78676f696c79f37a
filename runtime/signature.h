// What a plan knows an op by.

#ifndef LOWTIDE_RUNTIME_SIGNATURE_H_
#define LOWTIDE_RUNTIME_SIGNATURE_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>

#include "runtime/hash.h"
#include "runtime/op_traits.h"

namespace lowtide::core {

struct Signature {
  static Signature Of(const OpTraits& op, bool backward) {
    return {.hash = Mix(op.name_hash, backward ? 1 : 0)};
  }

  void Add(const at::TensorBase& tensor) {
    hash = Mix(hash, static_cast<uint64_t>(tensor.scalar_type()) << 8 |
                         static_cast<uint64_t>(tensor.dim()));
    elements += tensor.numel();
  }

  uint64_t hash = 0;  // Of its name, dtypes and ranks. Plans store it, so it must never change.
  int64_t elements = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SIGNATURE_H_
