// Cross-entropy a few rows at a time, with the bits of the whole.
//
// PyTorch's needs three tensors the size of the logits in backward: their log-softmax, its gradient
// and theirs. The program never sees the first two, so here they exist only in pieces. The third
// takes the place of the logits, if the program has let go of those.

#ifndef LOWTIDE_RUNTIME_SPLIT_LOSS_H_
#define LOWTIDE_RUNTIME_SPLIT_LOSS_H_

#include <ATen/core/Tensor.h>

#include <memory>

namespace lowtide::core {

// A tensor as it was, whatever has been written to it since.
class Snapshot {
 public:
  virtual ~Snapshot() = default;
  // Only to read.
  virtual at::Tensor Read() = 0;
  // In place of the last Read: the tensor to write over, or none if anyone else may be using it.
  virtual at::Tensor Donate() = 0;
};

// Any thread may call these.
class LossKeeper {
 public:
  virtual ~LossKeeper() = default;
  // Whether logits of this size are worth the splitting.
  virtual bool Splits(const at::Tensor& logits) = 0;
  // Null if writes to the tensor could go unnoticed.
  virtual std::unique_ptr<Snapshot> TakeSnapshot(const at::Tensor& logits) = 0;
};

// Call it once. `keeper` is never destroyed.
void InstallLossKeeper(LossKeeper& keeper);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SPLIT_LOSS_H_
