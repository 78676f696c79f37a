// The search for a plan that pages: it moves weights, gradients and optimizer state too.
//
// A price for the link's time gives each pass a set of reruns, as a minimum cut. PagingProblem fits
// the rest into the budget, and the simulator says which prices are best.

#ifndef LOWTIDE_PLANNER_CYCLE_H_
#define LOWTIDE_PLANNER_CYCLE_H_

#include <cstdint>
#include <optional>

#include "planner/search.h"

namespace lowtide::core {

// Of what the program has, values move whose `paging` is at least `least`. None if the host has too
// little room for any such plan.
std::optional<Outcome> SearchCycle(const Step& step, Means means, Paging least,
                                   int64_t budget_bytes, double effort);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_CYCLE_H_
