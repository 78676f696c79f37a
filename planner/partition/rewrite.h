// Rewrites a profile as if calls of compiled regions had saved other values.

#ifndef LOWTIDE_PLANNER_PARTITION_REWRITE_H_
#define LOWTIDE_PLANNER_PARTITION_REWRITE_H_

#include <span>

#include "graph/profile.h"
#include "planner/partition/joint.h"

namespace lowtide::core {

struct Repartition {
  const Joint* joint = nullptr;
  OpId forward;  // The call's two ops in the profile.
  OpId backward;
  const Partition* from = nullptr;
  const Partition* to = nullptr;
  int64_t doubt_bytes = 0;  // Added to the estimate of its backward's peak.
};

// False if it would save an input that the program writes to before backward.
bool IsSound(const Graph& step, const Repartition& change);

// What is saved is known exactly, but what a region takes besides is an estimate. `caution` is the
// share of its peak that is added for that.
Profile Repartitioned(Profile profile, std::span<const Repartition> changes, double caution);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PARTITION_REWRITE_H_
