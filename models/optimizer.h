// torch.optim.SGD and torch.optim.AdamW with their default settings.

#ifndef LOWTIDE_MODELS_OPTIMIZER_H_
#define LOWTIDE_MODELS_OPTIMIZER_H_

#include <cstdint>
#include <vector>

#include "profiler/subject.h"

namespace lowtide::core {

enum class OptimizerKind : uint8_t { kNone, kSgd, kAdamW };

// LibTorch's own optimizers launch several kernels for each parameter.
class Optimizer {
 public:
  // Allocates all state now, so that the first step is like every other.
  Optimizer(OptimizerKind kind, double learning_rate, std::vector<NamedTensor> parameters);

  // Leaves parameters without a gradient alone. What can be checked or allocated is, before any
  // weight is written.
  void Step();

  // Whether a Step failed after it had begun to write.
  bool torn() const { return torn_; }

  void Reset();

  std::vector<NamedTensor> State() const;

 private:
  struct Moments {
    at::TensorBase average;
    at::TensorBase average_square;
    at::TensorBase step;
  };

  void StepSgd();
  void StepAdamW();

  OptimizerKind kind_;
  double learning_rate_;
  std::vector<NamedTensor> parameters_;
  std::vector<Moments> moments_;  // For AdamW, one for each parameter.
  bool torn_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_OPTIMIZER_H_
