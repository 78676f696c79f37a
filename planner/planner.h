// Chooses what to swap and what to recompute so that a profiled step fits a budget.

#ifndef LOWTIDE_PLANNER_PLANNER_H_
#define LOWTIDE_PLANNER_PLANNER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

struct PlanOptions {
  int64_t budget_bytes = 0;
  Strategy strategy = Strategy::kBest;
  std::optional<int64_t> host_limit_bytes = std::nullopt;  // By default, the profile's.
  // Scales how long the search goes on. The same options always give the same plan.
  double effort = 1;
  // If the budget cannot be met, give the plan with the lowest peak instead of failing.
  bool settle = false;
};

// Fails with ResourceExhausted if the budget cannot be met. `lowest` then gets the nearest plan.
absl::StatusOr<Plan> MakePlan(const Profile& profile, const PlanOptions& options,
                              Plan* lowest = nullptr);

struct CurvePoint {
  int64_t peak_bytes = 0;
  double step_seconds = 0;
};

// Step time against peak, from the lowest reachable peak to the unplanned one, in at most `points`
// points. Time never rises with the peak. Ignores the budget in `options`.
absl::StatusOr<std::vector<CurvePoint>> BudgetCurve(const Profile& profile,
                                                    const PlanOptions& options, int points);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PLANNER_H_
