// A compiled region's forward and backward as one graph, and what it costs to part the two at a
// given set of saved values.

#ifndef LOWTIDE_PLANNER_PARTITION_JOINT_H_
#define LOWTIDE_PLANNER_PARTITION_JOINT_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "planner/step.h"

namespace lowtide::core {

// What the compiler makes of an op.
enum class Fusion : uint8_t {
  kNone,       // A kernel of its own: its inputs and outputs are in memory.
  kPointwise,  // Part of its readers' kernels.
  kRandom,     // The same, but it has much arithmetic to do.
  kReduction,  // Shares a kernel, but its outputs are in memory.
};

// Forward's ops come first, and each pass ends with an op that reads its results. An op of forward
// whose outputs nothing there reads runs only if they are saved.
//
// Of a value, `saved` says that PyTorch's own partition saves it, and `stable` that any may. Those
// that backward makes, or is given, are of the kind kGradient.
struct Joint {
  Graph graph;
  IdVector<OpId, Fusion> fusion;
  double bytes_per_second = 0;  // Read or written by a fused kernel.
  int64_t tuning_bytes = 0;     // What its kernels take beside their arguments, in their first run.

  double TrafficSeconds(int64_t bytes) const {
    return static_cast<double>(bytes) / bytes_per_second;
  }
};

struct Partition {
  std::vector<ValueId> saved;  // In order, parameters included.
  // What saving and recomputing take. Only differences between partitions mean anything.
  double seconds = 0;
  int64_t saved_bytes = 0;     // Less parameters.
  int64_t forward_bytes = 0;   // The most that forward has allocated at once.
  int64_t backward_bytes = 0;  // The same for backward, with what is left of the saved values.

  int64_t peak_bytes() const { return std::max(forward_bytes, backward_bytes); }
};

class JointCosts {
 public:
  explicit JointCosts(const Joint& joint);

  double SaveSeconds(ValueId value) const { return save_seconds_[value]; }
  double RerunSeconds(OpId op) const { return rerun_seconds_[op]; }
  // Fused kernels compute in float32. To save a 16-bit value that they would have passed on among
  // themselves, such as a residual sum, rounds it where PyTorch's own partition does not.
  bool SavingRounds(ValueId value) const { return saving_rounds_[value] != 0; }
  OpId first_backward_op() const { return first_backward_op_; }

  // Backward recomputes what it needs and `saved` lacks. What it does not need is left out.
  Partition Weigh(std::span<const ValueId> saved) const;
  Partition PyTorchPartition() const;

 private:
  using Flags = IdVector<ValueId, uint8_t>;

  std::vector<OpId> ForwardOrder(std::span<const ValueId> saved) const;
  Flags InMemory(std::span<const OpId> order) const;
  int64_t PeakBytes(std::span<const OpId> order, std::span<const ValueId> saved) const;

  const Joint& joint_;
  OpId first_backward_op_;
  Flags saving_rounds_;
  IdVector<ValueId, double> save_seconds_;
  IdVector<OpId, double> rerun_seconds_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PARTITION_JOINT_H_
