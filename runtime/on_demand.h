// Evictions with no plan to go by.
//
// Backward wants values in the reverse of the order in which forward made them, so the oldest go
// first. A value is recomputed if the reruns behind it are few. If not it is swapped, or failing
// that kept, and either way becomes a checkpoint for the values after it.

#ifndef LOWTIDE_RUNTIME_ON_DEMAND_H_
#define LOWTIDE_RUNTIME_ON_DEMAND_H_

#include <cstdint>

#include "graph/plan.h"
#include "runtime/ledger.h"
#include "runtime/swap_tier.h"

namespace lowtide::core {

struct Demand {
  int64_t bytes = 0;
  // The bytes are needed for certain, so even checkpoints may go, at any price in reruns.
  bool urgent = false;
  Method prefer = Method::kRecompute;
  bool may_recompute = true;
  SwapTier* tier = nullptr;  // Null if nothing may be swapped.
};

// Frees about `demand.bytes` if it can, and returns the number of values evicted.
int EvictOnDemand(Ledger& ledger, const Demand& demand);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_ON_DEMAND_H_
