// What to do with a step's values, and when. A plan stands without the profile that it was made
// from.

#ifndef LOWTIDE_GRAPH_PLAN_H_
#define LOWTIDE_GRAPH_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/profile.h"

namespace lowtide::core {

// A value is on the device while the program or Lowtide has it. The program has it from its
// producer to `released`, and during its `unpacked` spans. Lowtide has a saved value until `freed`,
// and others as these verbs say.
enum class Verb : uint8_t {
  // Keeps a value, which is on the device now, for reruns to read until kRelease: past `released`
  // if it is not saved, past `freed` if it is. If it is overwritten meanwhile, it is copied first.
  kHold,
  // Starts a copy to the host, unless the one there is current. Only a plan that pages may copy a
  // value that the program has.
  kOffload,
  // Frees a value once its copy, if any, has finished. With no copy, the program must not have it
  // now, and it has to be recomputed before its next use.
  kDrop,
  // Allocates a dropped value and starts its copy back. The first reader waits for that copy. The
  // one on the host is given up then if forward made the value, and else when it is overwritten.
  kPrefetch,
  // Reruns the value's producer, whose inputs must be on the device. The producer's other outputs
  // that are needed come from the same rerun, and are listed right after. An op that works in place
  // does so again if the version it overwrites is released next; otherwise it works on a copy.
  kRecompute,
  // No later rerun reads the value. It is freed, with its copy, unless autograd still needs it.
  // Ends a kHold, and the life of a value that was recomputed only to be read by other reruns.
  kRelease,
};

struct Action {
  OpId op;  // Done just before this op, in the order listed.
  Verb verb = Verb::kDrop;
  ValueId value;

  bool operator==(const Action&) const = default;
};

// The most that a GPU's allocator gives one op beyond what it gave last time.
inline constexpr int64_t kGpuJitterBytes = 6 << 20;

enum class Method : uint8_t { kKeep, kSwap, kRecompute };

// A value that actions name.
struct PlannedValue {
  ValueId id;  // In the profile.
  // How to find it in a running step: its place among the outputs of its producer.
  OpId producer;
  int32_t output = 0;
  // For one that is older than the step: its first reader, if any, and its place among the inputs.
  struct Reader {
    OpId op;
    int32_t input = 0;
  };
  std::optional<Reader> reader = std::nullopt;
  int64_t bytes = 0;
  Method method = Method::kKeep;
  // The time that evicting it adds to the step. Its MSPS is bytes / cost_seconds.
  double cost_seconds = 0;
};

struct PlannedOp {
  uint64_t signature = 0;
  int64_t need_bytes = 0;  // How far it raises the allocator's count: outputs and workspace.
};

// What some calls of a compiled region save for backward.
struct PlannedPartition {
  uint64_t region = 0;         // A hash of its graph.
  std::vector<int32_t> calls;  // Counted from 0, among that region's calls in one step.
  std::vector<int64_t> sizes;  // The largest values of its dynamic sizes for which this holds.
  // Nodes of its joint graph. None for those that PyTorch would choose.
  std::optional<std::vector<std::string>> saved;
};

enum class Strategy : uint8_t { kBest, kMsps, kRecompute, kSwap };

struct Plan {
  ModelInfo model;
  std::string device_type;
  Strategy strategy = Strategy::kBest;
  int64_t budget_bytes = 0;

  // Predicted for the step under this plan.
  int64_t peak_bytes = 0;
  double step_seconds = 0;
  int64_t host_bytes = 0;  // The most on the host at once.
  // No plan inside the budget can be faster than this.
  double lower_bound_seconds = 0;

  int64_t unplanned_peak_bytes = 0;
  double unplanned_step_seconds = 0;
  int64_t start_bytes = 0;  // Allocated as the profiled step began.

  std::vector<PlannedOp> ops;        // Indexed by OpId.
  std::vector<PlannedValue> values;  // Sorted by id.
  std::vector<Action> actions;       // Sorted by op.
  std::optional<std::vector<PlannedPartition>> partitions;

  // Whether it moves what the program has, such as weights. It is then a cycle: a step begins with
  // what the last one left on the host, and list ops run in the pieces that `ops` has.
  std::optional<bool> pages;
  // Where each forward pass begins.
  std::optional<std::vector<OpId>> passes;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_PLAN_H_
