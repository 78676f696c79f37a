// A profile, with or without a plan, as a file for people or for other tools.

#ifndef LOWTIDE_REPORT_REPORT_H_
#define LOWTIDE_REPORT_REPORT_H_

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// Told how far the page has come in planning for other budgets, which is most of its time.
using ReportProgress = std::function<void(int64_t done, int64_t total)>;

// Fails if WriteReport could not write to `path`.
absl::Status CheckReportPath(const std::string& path);

// Writes the page (.html), a Chrome trace for Perfetto (.json) or the table of ops (.csv), as the
// extension of `path` says. `plan` may be null. A plan made from another profile is refused.
absl::Status WriteReport(const Profile& profile, const Plan* plan, const std::string& path,
                         const ReportProgress& progress = nullptr);

// The page inside an <iframe>, which keeps its styles and scripts apart from a notebook's.
absl::StatusOr<std::string> ReportHtml(const Profile& profile, const Plan* plan);

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_REPORT_H_
