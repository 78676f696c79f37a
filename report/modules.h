// Time and memory rolled up the module tree.

#ifndef LOWTIDE_REPORT_MODULES_H_
#define LOWTIDE_REPORT_MODULES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace lowtide::core {

struct ModuleTotals {
  int64_t ops = 0;
  double forward_seconds = 0;  // Device time; the loss counts as forward.
  double backward_seconds = 0;
  int64_t parameter_bytes = 0;
  int64_t saved_bytes = 0;  // Activations that autograd keeps for backward.
  int64_t peak_bytes = 0;   // Its values of any kind at the step's peak.
  // Those of its inputs, activations and temporaries at the peak that no plan could evict there.
  int64_t held_bytes = 0;

  double seconds() const { return forward_seconds + backward_seconds; }
  ModuleTotals& operator+=(const ModuleTotals& other);
};

struct Module {
  std::string name;  // The last part of `path`.
  std::string path;  // Empty for the root.
  size_t parent = 0;
  int depth = 0;
  bool folded = false;  // It stands for several numbered siblings.
  ModuleTotals own;
  ModuleTotals total;  // With everything below it.
};

// Backward ops count for the module that caused them. Optimizer ops count for none.
struct ModuleTree {
  // The root, then depth first; siblings in the order that they first ran.
  std::vector<Module> modules;
  std::vector<size_t> of_op;     // Indexed by OpId.
  std::vector<size_t> of_value;  // By ValueId.
};

// What lies deeper counts for its ancestor at this depth.
inline constexpr int kMaxModuleDepth = 32;

// `path`, or words for the root, whose path is empty.
std::string ModuleLabel(const std::string& path);

ModuleTree RollUp(const Graph& graph);

// The same, with numbered siblings that run the same ops made one: "encoder.layer.[0-23].output".
ModuleTree RollUpFolded(const Graph& graph);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_MODULES_H_
