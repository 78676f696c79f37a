// A step in the Chrome trace format, which Perfetto opens.

#ifndef LOWTIDE_REPORT_TRACE_H_
#define LOWTIDE_REPORT_TRACE_H_

#include <string>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// One process for the measured step and, if `plan` is not null, one for the planned step. Each has
// tracks for phases, compute and copies, and counters for memory.
absl::StatusOr<std::string> ChromeTrace(const Profile& profile, const Plan* plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_TRACE_H_
