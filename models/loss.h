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
// targets do not fit.
using Loss =
    std::function<at::Tensor(const c10::IValue& output, const std::vector<c10::IValue>& targets)>;

// `name` is "cross-entropy", "mse", "bce" or a TorchScript file. If it is empty, a target's type
// chooses between the first two; without one, the output alone makes the loss. If that output is
// no loss itself, a stand-in is used, and `on_stand_in` is called first.
absl::StatusOr<Loss> MakeLoss(const std::string& name, bool has_target, c10::Device device,
                              std::function<void()> on_stand_in);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_LOSS_H_
