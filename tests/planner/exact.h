// The fastest possible step on a CPU, by a shortest path through every state that memory can be in.
// It works from the profile alone, so it finds plans that the planner could not even express.

#ifndef LOWTIDE_TESTS_PLANNER_EXACT_H_
#define LOWTIDE_TESTS_PLANNER_EXACT_H_

#include <cstdint>
#include <optional>

#include "graph/profile.h"

namespace lowtide::core {

// Nothing if no plan fits. Actions themselves are taken to be free. For up to about ten
// activations.
std::optional<double> ExactStepSeconds(const Profile& profile, int64_t budget_bytes,
                                       int64_t host_limit_bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_PLANNER_EXACT_H_
