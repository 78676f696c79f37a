// Turns a layout into actions, and times its copies.
//
// Copies out start as soon as the program lets go. Drops come as late, and prefetches as early, as
// the limit allows, up to where a link of half the speed would have finished.

#ifndef LOWTIDE_PLANNER_SCHEDULE_H_
#define LOWTIDE_PLANNER_SCHEDULE_H_

#include <cstdint>
#include <vector>

#include "graph/plan.h"
#include "planner/layout.h"

namespace lowtide::core {

// On a GPU, the room under `limit_bytes` goes to later drops and earlier prefetches, so that
// compute waits as little as it can. The peak is at most that limit or the layout's own, if it is
// higher.
std::vector<Action> Schedule(const Layout& layout, int64_t limit_bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_SCHEDULE_H_
