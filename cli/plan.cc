// lowtide plan

#include <iostream>
#include <memory>

#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "graph/format.h"
#include "graph/names.h"
#include "planner/planner.h"
#include "report/shortfall.h"
#include "report/terminal.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct PlanFlags {
  std::string profile;
  std::string budget;
  std::string strategy = "best";
  std::string host_limit;
  std::optional<double> effort;
  std::string output;
};

// Of saved values only: a plan also lists what its reruns read.
int64_t BytesBy(const Profile& profile, const Plan& plan, Method method) {
  int64_t bytes = 0;
  for (const PlannedValue& value : plan.values) {
    if (value.method == method && profile.graph[value.id].saved) bytes += value.bytes;
  }
  return bytes;
}

void PrintAsJson(const Profile& profile, const Plan& plan) {
  OrderedJson json;
  json["model"] = plan.model.name;
  json["strategy"] = Name(plan.strategy);
  json["budget_bytes"] = plan.budget_bytes;
  json["peak_bytes"] = plan.peak_bytes;
  json["step_seconds"] = plan.step_seconds;
  json["lower_bound_seconds"] = plan.lower_bound_seconds;
  json["unplanned_peak_bytes"] = plan.unplanned_peak_bytes;
  json["unplanned_step_seconds"] = plan.unplanned_step_seconds;
  json["host_bytes"] = plan.host_bytes;
  json["swapped_bytes"] = BytesBy(profile, plan, Method::kSwap);
  json["recomputed_bytes"] = BytesBy(profile, plan, Method::kRecompute);
  if (profile.prediction) json["caveats"] = profile.prediction->caveats;
  PrintJson(json);
}

absl::Status RunPlan(const PlanFlags& flags, const Context& context) {
  if (flags.budget.empty()) {
    return absl::InvalidArgumentError("Name a budget: --budget 20GiB, 50% or auto.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(const BudgetSpec budget, ParseBudget(flags.budget));
  PlanOptions options;
  LOWTIDE_ASSIGN_OR_RETURN(options.strategy, ParseName<Strategy>(flags.strategy));
  LOWTIDE_ASSIGN_OR_RETURN(options.host_limit_bytes, ParseHostLimitFlag(flags.host_limit));
  options.effort = flags.effort.value_or(options.effort);
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, {flags.profile}));

  LOWTIDE_ASSIGN_OR_RETURN(const Profile profile, LoadProfile(flags.profile));
  options.budget_bytes = budget.Resolve(PeakBytes(profile), profile.device.capacity_bytes);
  LOWTIDE_ASSIGN_OR_RETURN(const Plan plan, PlanOrExplain(profile, options));
  if (!flags.output.empty()) LOWTIDE_RETURN_IF_ERROR(SavePlan(plan, flags.output));
  if (context.json) {
    PrintAsJson(profile, plan);
  } else {
    if (profile.prediction) std::cout << Headline(profile) << "\n" << CaveatText(profile) << "\n";
    std::cout << PlanText(profile, plan);
    if (!flags.output.empty()) std::cout << "\nWrote " << Printable(flags.output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefinePlan(CLI::App& app) {
  auto given = std::make_shared<PlanFlags>();
  app.add_option("PROFILE", given->profile, "A file from `lowtide profile -o`")->required();
  app.add_option("--budget", given->budget, "20GiB, 50% of the unplanned peak, or auto");
  app.add_option("--strategy", given->strategy, "best, msps, recompute or swap");
  app.add_option("--host-limit", given->host_limit,
                 "The most to swap out at once; by default the profile's");
  AddNumber(app, "--effort", given->effort, "Scales how long the search goes on; by default 1");
  app.add_option("-o,--output", given->output, "Where to write the plan, as JSON");
  return [given](const Context& context) { return RunPlan(*given, context); };
}

}  // namespace lowtide::core
