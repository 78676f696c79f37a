// Tells a batch's target from the model's arguments.

#ifndef LOWTIDE_MODELS_BATCH_H_
#define LOWTIDE_MODELS_BATCH_H_

#include <ATen/core/ivalue.h>

#include <vector>

#include "absl/status/statusor.h"
#include "models/model.h"

namespace lowtide::core {

struct Batch {
  std::vector<c10::IValue> arguments;
  std::vector<c10::IValue> targets;
  // What could have been the target has gone to the model.
  bool in_doubt = false;
};

// For the parts of one file. The target is the last of several, or a dict's entry with a name such
// as "labels". It goes to the model if that takes it, unless the loss `needs_target`.
absl::StatusOr<Batch> SplitBatch(const Model& model, const std::vector<c10::IValue>& parts,
                                 bool needs_target);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_BATCH_H_
