// What less memory would cost.

#ifndef LOWTIDE_REPORT_OUTLOOK_H_
#define LOWTIDE_REPORT_OUTLOOK_H_

#include <vector>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "planner/planner.h"
#include "report/report.h"

namespace lowtide::core {

struct Outlook {
  // Whether the unplanned step is too large for its device.
  bool over_device = false;
  // For that device if so, and otherwise for half of the peak. If that is out of reach, the plan
  // with the lowest peak.
  Plan target;
  // By rising peak. It never lies above `target`, or above the plan given.
  std::vector<CurvePoint> curve;
  // Whether these plans were made without recomputation, so that better ones may exist.
  bool swaps_alone = false;
};

// `plan` may be null.
absl::StatusOr<Outlook> LookAhead(const Profile& profile, const Plan* plan,
                                  const ReportProgress& progress);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_OUTLOOK_H_
