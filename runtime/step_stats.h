// What the runtime did in one step.

#ifndef LOWTIDE_RUNTIME_STEP_STATS_H_
#define LOWTIDE_RUNTIME_STEP_STATS_H_

#include <cstdint>
#include <string>

namespace lowtide::core {

struct StepStats {
  int64_t peak_bytes = 0;
  int64_t swapped_bytes = 0;  // Copied to the host.
  int64_t fetched_bytes = 0;  // Copied back.
  int64_t spilled_bytes = 0;  // Allocated on the host, for want of room.
  int64_t recomputed_bytes = 0;
  int64_t host_bytes = 0;           // The most that was on the host at once.
  int64_t host_reserved_bytes = 0;  // What that took there.
  int64_t unplanned_evictions = 0;  // Made on demand, to stay inside the budget.
  int64_t unmatched_ops = 0;        // Of forward and backward, not found in the plan.
  int64_t ops = 0;
  int64_t skimmed_ops = 0;  // Run with no recipe, as the plan has no use for them.
  int64_t split_ops = 0;    // Run by rows, as their operands were on the host.
  std::string slowest_op;   // Of those that could not be, the one with the most there.
  bool split_loss = false;  // A loss was too large to run whole.
  // The count at which the device ran out of memory, and Lowtide evicted and went on; or 0.
  int64_t out_of_memory_bytes = 0;
  int passes = 0;            // Forward passes that backward has followed.
  bool graph_lives = false;  // What was saved before the last backward is not all gone.
  bool updated = false;      // An optimizer has changed the weights.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_STEP_STATS_H_
