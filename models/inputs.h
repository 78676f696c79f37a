// Turns SPECs into the values of a batch.

#ifndef LOWTIDE_MODELS_INPUTS_H_
#define LOWTIDE_MODELS_INPUTS_H_

#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/input_spec.h"

namespace lowtide::core {

// One value for each spec, or one for each part of a tuple or a lone list in a file. Folders are
// gone through in a cycle. Random tensors are drawn from the device's default generator.
absl::StatusOr<std::vector<c10::IValue>> MakeInputs(const std::vector<InputSpec>& specs,
                                                    int64_t batch, c10::Device device);

// Finds what is wrong with a batch's file, as far as that shows without reading its tensors.
absl::Status CheckBatchFile(const std::string& path);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_INPUTS_H_
