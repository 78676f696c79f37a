// A step's ops as a table for spreadsheets and data frames.

#ifndef LOWTIDE_REPORT_CSV_H_
#define LOWTIDE_REPORT_CSV_H_

#include <string>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// RFC 4180, with a row for each op. `plan` may be null, and otherwise must be for the profile.
absl::StatusOr<std::string> OpsCsv(const Profile& profile, const Plan* plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_CSV_H_
