// What must hold of a profile or a plan before anything indexes into it or adds it up.

#ifndef LOWTIDE_GRAPH_CHECK_H_
#define LOWTIDE_GRAPH_CHECK_H_

#include "absl/status/status.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// The error names the first field at fault, as in "ops[3].inputs names no value".
absl::Status CheckProfile(const Profile& profile);
absl::Status CheckPlan(const Plan& plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_CHECK_H_
