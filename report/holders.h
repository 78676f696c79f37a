// What the memory at a step's peak consists of, by tensor and by module.

#ifndef LOWTIDE_REPORT_HOLDERS_H_
#define LOWTIDE_REPORT_HOLDERS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "report/modules.h"

namespace lowtide::core {

// Values that differ only in the block that they belong to.
struct TensorGroup {
  std::string type;
  std::string origin;  // The op that made them, or for weights and the like their kind.
  size_t module = 0;
  std::string source;
  int64_t count = 0;
  int64_t bytes = 0;  // Of all of them.
};

// Largest first.
std::vector<TensorGroup> PeakTensors(const Graph& graph, const ModuleTree& tree);

struct Holder {
  std::string label;
  int64_t bytes = 0;
};

// Largest first. A module stands for all that is below it, unless it has so much that naming it
// would say little. The parts of a repeated block always do, so that they can be compared. What is
// in no module is named by its op and its shape.
std::vector<Holder> PeakHolders(const ModuleTree& tree, std::span<const TensorGroup> tensors);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_HOLDERS_H_
