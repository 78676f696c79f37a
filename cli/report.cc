// lowtide report

#include "report/report.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "cli/command.h"
#include "graph/format.h"
#include "report/choices.h"
#include "report/progress.h"
#include "report/terminal.h"
#include "report/text.h"
#include "report/torch_trace.h"

namespace lowtide::core {
namespace {

struct ReportFlags {
  std::string profile;
  std::string plan;
  std::string output;
};

absl::Status RunReport(const ReportFlags& flags, const Context& context) {
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, {flags.profile, flags.plan}));
  LOWTIDE_ASSIGN_OR_RETURN(const Profile profile, LoadProfileOrTrace(flags.profile));
  std::optional<Plan> plan;
  if (!flags.plan.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(plan, LoadPlan(flags.plan));
    LOWTIDE_RETURN_IF_ERROR(CheckPlanIsFor(profile, *plan));
  }
  if (!flags.output.empty()) {
    ProgressBar bar("Planning for other budgets");
    LOWTIDE_RETURN_IF_ERROR(
        WriteReport(profile, plan ? &*plan : nullptr, flags.output, bar.Callback()));
  }

  if (context.json) {
    OrderedJson json;
    json["model"] = profile.model.name;
    if (profile.mode != ProfileMode::kTime)
      json["peak_bytes"] = plan ? plan->peak_bytes : PeakBytes(profile);
    json["step_seconds"] = plan ? plan->step_seconds : StepSeconds(profile);
    if (!flags.output.empty()) json["output"] = flags.output;
    PrintJson(json);
  } else if (!flags.output.empty()) {
    std::cout << "Wrote " << Printable(flags.output) << ".\n";
  } else if (plan) {
    std::cout << ProfileText(profile, plan->budget_bytes) << '\n' << PlanText(profile, *plan);
  } else {
    std::cout << ProfileText(profile);
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineReport(CLI::App& app) {
  auto given = std::make_shared<ReportFlags>();
  app.add_option("PROFILE", given->profile,
                 "A file from `lowtide profile -o`, or a torch.profiler trace")
      ->required();
  app.add_option("--plan", given->plan, "A plan made from that profile");
  app.add_option(
      "-o,--output", given->output,
      "report.html, trace.json for Perfetto, or ops.csv; by default, tables are printed");
  return [given](const Context& context) { return RunReport(*given, context); };
}

}  // namespace lowtide::core
