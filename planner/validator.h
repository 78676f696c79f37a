// A second opinion on a plan. It shares no code with the search or the simulator.

#ifndef LOWTIDE_PLANNER_VALIDATOR_H_
#define LOWTIDE_PLANNER_VALIDATOR_H_

#include "absl/status/status.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// Checks that each action is allowed where it stands, that each value is there when it is read,
// that nothing stays held, and that the plan states its peak and host bytes truly.
absl::Status Validate(const Profile& profile, const Plan& plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_VALIDATOR_H_
