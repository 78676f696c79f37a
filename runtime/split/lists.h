// Runs an op on lists of tensors, such as an optimizer's, a few tensors at a time, so that its
// operands need not all be on the device at once. The bits are those of the whole call.

#ifndef LOWTIDE_RUNTIME_SPLIT_LISTS_H_
#define LOWTIDE_RUNTIME_SPLIT_LISTS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/hooks/dispatcher.h"

namespace lowtide::core {

// Where pieces end, for lists whose places have that many bytes each. It depends on nothing else,
// so that a step has the same pieces under any budget.
std::vector<size_t> CutList(std::span<const int64_t> bytes, c10::DeviceType device);

// Leaves the results on the call's stack. `run` gets the call itself if it cannot be cut.
void RunInPieces(const Call& call, absl::FunctionRef<void(const Call&)> run);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_SPLIT_LISTS_H_
