// What a training step minimizes.

#ifndef LOWTIDE_MODELS_LOSS_H_
#define LOWTIDE_MODELS_LOSS_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

// Gives a scalar, or an undefined tensor if no output has a gradient. Throws if the output and the
// targets do not fit. With no target, the output alone makes the loss. If that output is no loss
// itself, a stand-in is used, and `on_stand_in` is called first.
using Loss =
    std::function<at::Tensor(const c10::IValue& output, const std::vector<c10::IValue>& targets,
                             const std::function<void()>& on_stand_in)>;

// Whether it is "cross-entropy", "mse" or "bce", which need a target.
bool IsNamedLoss(const std::string& name);

// `name` is one of those or a TorchScript file. If it is empty, a target's type chooses between the
// first two.
absl::StatusOr<Loss> MakeLoss(const std::string& name, bool may_have_target, c10::Device device);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_LOSS_H_
