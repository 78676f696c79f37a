// Reads what torch.save wrote.

#ifndef LOWTIDE_MODELS_SAVED_TENSORS_H_
#define LOWTIDE_MODELS_SAVED_TENSORS_H_

#include <ATen/core/ivalue.h>

#include <string>

#include "absl/status/statusor.h"

namespace lowtide::core {

// Dense, quantized, sparse and nested tensors, alone or in tuples, lists and dicts. They are put on
// the CPU, wherever they were saved from. Fails if there is none.
absl::StatusOr<c10::IValue> ReadSavedTensors(const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_SAVED_TENSORS_H_
