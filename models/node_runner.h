// Lists a flattened TorchScript graph, and runs its nodes one at a time.

#ifndef LOWTIDE_MODELS_NODE_RUNNER_H_
#define LOWTIDE_MODELS_NODE_RUNNER_H_

#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>

#include <vector>

#include "absl/status/statusor.h"
#include "models/flat_graph.h"
#include "models/listing.h"

namespace lowtide::core {

Listing ListNodes(torch::jit::Graph& graph);

// The same listing, measured without gradients after one run to warm up. `arguments` starts with
// the module.
absl::StatusOr<Listing> MeasureNodes(torch::jit::Graph& graph,
                                     const std::vector<c10::IValue>& arguments, c10::Device device);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_NODE_RUNNER_H_
