// Evictions with no plan to go by.
//
// Backward wants values in the reverse of the order in which forward used them, so the least
// recently used go first. A saved value is recomputed if the reruns behind it are few. If not it is
// swapped, or failing that kept, and either way becomes a checkpoint for the values after it. What
// the program has is paged only when that is not enough.

#ifndef LOWTIDE_RUNTIME_ON_DEMAND_H_
#define LOWTIDE_RUNTIME_ON_DEMAND_H_

#include <cstdint>

#include "graph/plan.h"
#include "runtime/memory/pager.h"
#include "runtime/rerun/lineage.h"

namespace lowtide::core {

// What may be evicted.
enum class Reach : uint8_t {
  kNothing,
  kStale,  // What no op has used for a whole step.
  // What the program cannot tell from where it was. Code that Lowtide does not see may be running,
  // with addresses that no tripwire has told of.
  kUnseen,
  kAll,
};

struct Demand {
  int64_t bytes = 0;
  Reach reach = Reach::kUnseen;
  // The bytes are needed for certain, so even checkpoints may go, at any price in reruns.
  bool urgent = false;
  bool may_recompute = true;
  // Swapping comes before recomputing, and with `pages`, what the program has is no last resort.
  Method prefer = Method::kRecompute;
  bool pages = false;
  // On the pager's clock: when the step before began, and when the running backward pass did.
  int64_t stale_until = 0;
  int64_t backward_since = kNoLimit;
};

// Frees about `demand.bytes` if it can, and returns the number of buffers evicted.
int EvictOnDemand(Pager& pager, Lineage& lineage, const Demand& demand);

// Drops saved values that are on the host, those with the fewest reruns behind them first, until
// `enough` says that it has got its `bytes` there. Returns their number.
int ClearHostOnDemand(Pager& pager, Lineage& lineage, int64_t bytes,
                      absl::FunctionRef<bool()> enough);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_ON_DEMAND_H_
