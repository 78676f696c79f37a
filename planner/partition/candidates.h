// Finds the partitions of a joint graph that are worth having.
//
// At a price for memory, the cheapest set of saved values is a minimum cut, as in planner/cut.h.
// But here a value costs time to save if fusion would have kept it out of memory, and next to none
// to recompute if it fuses with its readers.

#ifndef LOWTIDE_PLANNER_PARTITION_CANDIDATES_H_
#define LOWTIDE_PLANNER_PARTITION_CANDIDATES_H_

#include <vector>

#include "planner/partition/joint.h"

namespace lowtide::core {

// At all prices. PyTorch's own is first; the rest are in no order.
std::vector<Partition> Partitions(const Joint& joint);

// The fastest of those whose peak is about the lowest.
Partition LeanestPartition(const Joint& joint);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PARTITION_CANDIDATES_H_
