// lowtide profile

#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "graph/format.h"
#include "graph/names.h"
#include "models/errors.h"
#include "profiler/op_bench.h"
#include "report/terminal.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct ProfileFlags {
  ModelFlags model;
  std::string mode = "memory";
  bool forward_only = false;
  bool ops_alone = false;
  std::string budget;
  std::string output;
};

void PrintAsJson(const Profile& profile, const OpBench* bench) {
  OrderedJson json;
  json["model"] = profile.model.name;
  json["device"] = profile.device.name;
  json["mode"] = Name(profile.mode);
  json["peak_bytes"] = PeakBytes(profile);
  json["step_seconds"] = StepSeconds(profile);
  json["op_count"] = std::ssize(profile.graph.ops);
  json["value_count"] = std::ssize(profile.graph.values);
  if (bench != nullptr) {
    OrderedJson alone;
    alone["cache_hits"] = bench->cache().stats().hits;
    alone["cache_misses"] = bench->cache().stats().misses;
    alone["seconds"] = bench->spent_seconds();
    json["ops_alone"] = alone;
  }
  PrintJson(json);
}

std::string AloneText(const OpBench& bench) {
  const OpCache::Stats& stats = bench.cache().stats();
  return absl::StrCat("\nTimed ", FormatCount(stats.hits + stats.misses, "distinct op"),
                      " alone in ", FormatSeconds(bench.spent_seconds()), "; the cache had ",
                      FormatShare(stats.hit_rate(), 1), " of them.\n");
}

absl::Status RunProfile(const ProfileFlags& flags, const Context& context) {
  LOWTIDE_ASSIGN_OR_RETURN(const ProfileMode mode, ParseName<ProfileMode>(flags.mode));
  std::optional<BudgetSpec> budget;
  if (!flags.budget.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(budget, ParseBudget(flags.budget));
  }
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, FilesRead(flags.model)));
  LOWTIDE_ASSIGN_OR_RETURN(ModelSetup setup, SetUp(flags.model, context));
  setup.trainer.forward_only = flags.forward_only;
  setup.profile.mode = mode;
  OpBench bench;
  if (flags.ops_alone) setup.profile.op_bench = &bench;
  LOWTIDE_ASSIGN_OR_RETURN(const auto trainer, OpenTrainer(setup));

  const absl::StatusOr<Profile> profile = ProfileTrainer(*trainer, setup.profile);
  if (IsOutOfMemory(profile.status())) {
    const bool can_swap = mode != ProfileMode::kSwap && !flags.forward_only;
    return absl::InternalError(absl::StrCat(
        "The step does not fit on the device. Use ", can_swap ? "--mode swap, or " : "",
        "a smaller batch.\n  cause: ", profile.status().message()));
  }
  LOWTIDE_RETURN_IF_ERROR(profile.status());
  if (!flags.output.empty()) LOWTIDE_RETURN_IF_ERROR(SaveProfile(*profile, flags.output));
  if (flags.ops_alone && !bench.cache().status().ok())
    Warn(std::string(bench.cache().status().message()));
  if (context.json) {
    PrintAsJson(*profile, setup.profile.op_bench);
  } else {
    std::optional<int64_t> budget_bytes;
    if (budget) budget_bytes = budget->Resolve(PeakBytes(*profile), profile->device.capacity_bytes);
    std::cout << ProfileText(*profile, budget_bytes);
    if (flags.ops_alone) std::cout << AloneText(bench);
    if (!flags.output.empty()) std::cout << "\nWrote " << Printable(flags.output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineProfile(CLI::App& app) {
  auto given = std::make_shared<ProfileFlags>();
  AddModelFlags(app, &given->model);
  app.add_option("--mode", given->mode, "time, memory, or swap for a model that does not fit");
  app.add_flag("--forward-only", given->forward_only, "Run forward alone, without gradients");
  app.add_flag("--ops-alone", given->ops_alone, "Also benchmark each distinct op, with a cache");
  app.add_option("--budget", given->budget, "Also list the ops that run while memory is over this");
  app.add_option("-o,--output", given->output, "Where to write the profile, as JSON");
  return [given](const Context& context) { return RunProfile(*given, context); };
}

}  // namespace lowtide::core
