#include "report/report.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"
#include "report/choices.h"
#include "report/csv.h"
#include "report/page.h"
#include "report/text.h"
#include "report/trace.h"

namespace lowtide::core {

namespace {

std::string ExtensionOf(const std::string& path) {
  return absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
}

}  // namespace

absl::Status CheckReportPath(const std::string& path) {
  LOWTIDE_RETURN_IF_ERROR(CheckWritable(path));
  for (const char* known : {".html", ".htm", ".json", ".csv"}) {
    if (ExtensionOf(path) == known) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "The name ", Printable(path),
      " does not say what to write. End it in .html for the page, .json for a Perfetto trace, or "
      ".csv for the table of ops."));
}

absl::Status WriteReport(const Profile& profile, const Plan* plan, const std::string& path,
                         const ReportProgress& progress) {
  if (plan != nullptr) LOWTIDE_RETURN_IF_ERROR(CheckPlanIsFor(profile, *plan));
  LOWTIDE_RETURN_IF_ERROR(CheckReportPath(path));
  const std::string extension = ExtensionOf(path);
  const absl::StatusOr<std::string> contents = extension == ".json" ? ChromeTrace(profile, plan)
                                               : extension == ".csv"
                                                   ? OpsCsv(profile, plan)
                                                   : Page(profile, plan, progress);
  return contents.ok() ? WriteFile(path, *contents) : contents.status();
}

absl::StatusOr<std::string> ReportHtml(const Profile& profile, const Plan* plan) {
  if (plan != nullptr) LOWTIDE_RETURN_IF_ERROR(CheckPlanIsFor(profile, *plan));
  LOWTIDE_ASSIGN_OR_RETURN(const std::string page, Page(profile, plan, nullptr));
  return InFrame(page);
}

}  // namespace lowtide::core
