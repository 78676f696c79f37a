// The HTML page: the files in report/page, with a step's data filled in.

#ifndef LOWTIDE_REPORT_PAGE_H_
#define LOWTIDE_REPORT_PAGE_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "predict/advice/advice.h"
#include "report/report.h"

namespace lowtide::core {

// One document that needs nothing else. With no plan, it shows the one for half of the peak.
absl::StatusOr<std::string> Page(const Profile& profile, const Plan* plan,
                                 const ReportProgress& progress);

// The same document, showing advice.
std::string AdvicePage(const Advice& advice);

// A page inside an <iframe>, which keeps its styles and scripts apart from a notebook's.
std::string InFrame(const std::string& page);

// The document without its data. report/embed.cmake generates this function.
std::string_view PageTemplate();

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_PAGE_H_
