// Chooses a partition for each call of a compiled region, under one budget for the whole step.
//
// A choice is judged by rewriting the profile as if its regions had been compiled so, and planning
// for that. So partitions compete with swaps, with rerunning a region whole, and with the eager
// code around them, and the one simulator prices them all.
//
// All regions' candidates are ordered by seconds for each byte, early calls first. For points along
// that order, the profile is rewritten as if the regions had been compiled so, and planned for. The
// fastest plan that fits decides: on a GPU by the device's time alone, and with a tenth of the host
// link's speed in reserve.

#ifndef LOWTIDE_PLANNER_PARTITION_CHOICE_H_
#define LOWTIDE_PLANNER_PARTITION_CHOICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "graph/profile.h"
#include "planner/partition/joint.h"
#include "planner/planner.h"

namespace lowtide::core {

// What a call of a region saves. None means what PyTorch would.
using Saved = std::optional<std::vector<ValueId>>;

// There is one for each op of the profile that is a region's forward, in their order.
struct RegionUse {
  std::shared_ptr<const Joint> joint;  // Null if its partition cannot be changed.
  Saved saved;                         // In the profiled step.
};

// The step's peak if all its regions had PyTorch's own partitions.
int64_t UnpartitionedPeakBytes(const Profile& profile, std::span<const RegionUse> uses);

// What each use should save. Those that share a joint graph get at most two different answers, as
// each has to be compiled, and PyTorch's own partitions stay unless others are clearly better.
std::vector<Saved> ChoosePartitions(const Profile& profile, std::span<const RegionUse> uses,
                                    const PlanOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PARTITION_CHOICE_H_
