// A TorchScript method as one graph that knows where each node came from.
//
// LibTorch's own inliner names only the last attribute on the way to a module, so that
// `encoder.layer.0` and `decoder.layer.0` are both "0".

#ifndef LOWTIDE_MODELS_FLAT_GRAPH_H_
#define LOWTIDE_MODELS_FLAT_GRAPH_H_

#include <memory>

#include "absl/status/statusor.h"
#include "profiler/subject.h"

namespace torch::jit {
struct Function;
struct Graph;
struct Node;
}  // namespace torch::jit

namespace lowtide::core {

// A copy of the method's graph with its calls inlined, and no other change.
absl::StatusOr<std::shared_ptr<torch::jit::Graph>> Flatten(torch::jit::Function& method);

// Where a node of a flattened graph came from.
Location LocateNode(const torch::jit::Node& node);

// The same, for the node that this thread's interpreter is running.
Location LocateRunningNode();

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_FLAT_GRAPH_H_
