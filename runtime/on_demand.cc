#include "runtime/on_demand.h"

#include <algorithm>
#include <vector>

namespace lowtide::core {
namespace {

// Reruns behind one value may allocate this many times the largest value: about one transformer
// layer or residual block. Backward then needs room for one such stretch at a time.
constexpr int64_t kStretch = 6;

// Bounds the work when a budget is so tight that reruns keep evicting each other's results.
constexpr int kMaxReruns = 8;

// Masks and position tables feed every layer. Holding them is cheaper than chaining through them.
constexpr int64_t kSmallInputRatio = 8;

}  // namespace

int EvictOnDemand(Ledger& ledger, const Demand& demand) {
  // Evicting changes the ledger's list, so this works on one of its own.
  std::vector<TrackedPtr> candidates;
  int64_t largest_bytes = 0;
  int64_t evictable_bytes = 0;
  for (Tracked* value : ledger.held()) {
    largest_bytes = std::max(largest_bytes, value->bytes);
    if (!Ledger::Evictable(*value)) continue;
    candidates.push_back(value->shared_from_this());
    evictable_bytes += value->bytes;
  }

  int evictions = 0;
  int64_t freed_bytes = 0;
  const auto pass = [&](const auto& evict) {
    for (const TrackedPtr& value : candidates) {
      if (freed_bytes >= demand.bytes) return;
      if (!value->held || !evict(*value)) continue;
      freed_bytes += value->bytes;
      ++evictions;
    }
  };
  const auto recompute = [&](Tracked& value, int64_t rerun_bytes) {
    return demand.may_recompute &&
           ledger.Drop(value, {.bytes = rerun_bytes,
                               .reruns = kMaxReruns,
                               .hold_bytes = value.bytes / kSmallInputRatio});
  };
  const auto swap = [&](Tracked& value) {
    return demand.tier != nullptr && ledger.Offload(value, *demand.tier) && ledger.Drop(value, {});
  };

  int64_t stretch_bytes =
      std::min(kStretch * largest_bytes, std::max(evictable_bytes, 2 * largest_bytes));
  pass([&](Tracked& value) {
    if (value.copy) return ledger.Drop(value, {});
    if (demand.prefer == Method::kSwap && swap(value)) return true;
    return (value.readers == 0 && recompute(value, stretch_bytes)) || swap(value);
  });
  // Longer stretches pay only while they are smaller than the checkpoints that they replace.
  while (demand.may_recompute && freed_bytes < demand.bytes &&
         2 * stretch_bytes < evictable_bytes - freed_bytes) {
    stretch_bytes *= 2;
    pass([&](Tracked& value) { return value.readers == 0 && recompute(value, stretch_bytes); });
  }
  if (demand.urgent) {
    const int64_t any = RerunLimits().bytes - 1;
    pass([&](Tracked& value) { return value.readers == 0 && recompute(value, any); });
    pass([&](Tracked& value) { return recompute(value, any); });
  }
  return evictions;
}

}  // namespace lowtide::core
