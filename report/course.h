// A step laid out in time, with or without a plan.

#ifndef LOWTIDE_REPORT_COURSE_H_
#define LOWTIDE_REPORT_COURSE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "planner/simulator.h"
#include "report/memory.h"

namespace lowtide::core {

struct PhaseRun {
  Phase phase = Phase::kForward;
  double start_seconds = 0;
  double end_seconds = 0;
};

struct Course {
  std::vector<Timeline::Slice> slices;
  // For each op, when the one before it is done; and last, when the last one is.
  std::vector<double> moment_seconds;
  std::vector<PhaseRun> phases;
  std::vector<KindBytes> memory;  // For each op; empty if the profile has times only.
};

// As measured if `plan` is null, and otherwise as simulated. The plan must be for the profile.
absl::StatusOr<Course> LayOut(const Profile& profile, const Plan* plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_COURSE_H_
