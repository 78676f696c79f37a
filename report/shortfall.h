// Puts into words why a budget cannot be met.

#ifndef LOWTIDE_REPORT_SHORTFALL_H_
#define LOWTIDE_REPORT_SHORTFALL_H_

#include <string>

#include "absl/status/statusor.h"
#include "planner/planner.h"

namespace lowtide::core {

// For a plan whose peak is over its budget: that peak, what holds the memory there, and what would
// help.
std::string ExplainShortfall(const Profile& profile, const Plan& plan, const PlanOptions& options);

// MakePlan, which fails with those words if the budget cannot be met.
absl::StatusOr<Plan> PlanOrExplain(const Profile& profile, const PlanOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_SHORTFALL_H_
