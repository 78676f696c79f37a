// lowtide profile

#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cli/command.h"
#include "cli/json.h"
#include "cli/model_flags.h"
#include "graph/format.h"
#include "graph/names.h"
#include "graph/status.h"
#include "models/errors.h"
#include "report/terminal.h"
#include "report/text.h"

namespace lowtide::core {
namespace {

struct ProfileFlags {
  ModelFlags model;
  std::string mode = "memory";
  bool forward_only = false;
  std::string output;
};

void PrintJson(const Profile& profile) {
  JsonObject json;
  json.Set("model", profile.model.name);
  json.Set("device", profile.device.name);
  json.Set("mode", Name(profile.mode));
  json.Set("peak_bytes", PeakBytes(profile));
  json.Set("step_seconds", StepSeconds(profile));
  json.Set("op_count", std::ssize(profile.graph.ops));
  json.Set("value_count", std::ssize(profile.graph.values));
  json.Print();
}

absl::Status RunProfile(const ProfileFlags& flags, const Context& context) {
  LOWTIDE_ASSIGN_OR_RETURN(const ProfileMode mode, ParseName<ProfileMode>(flags.mode));
  LOWTIDE_RETURN_IF_ERROR(CheckOutput(flags.output, flags.model.path));
  LOWTIDE_ASSIGN_OR_RETURN(ModelSetup setup, SetUp(flags.model, context));
  setup.trainer.forward_only = flags.forward_only;
  setup.profile.mode = mode;
  LOWTIDE_ASSIGN_OR_RETURN(const auto trainer, Trainer::Create(std::move(setup.trainer)));

  const absl::StatusOr<Profile> profile = ProfileTrainer(*trainer, setup.profile);
  if (IsOutOfMemory(profile.status())) {
    const bool can_swap = mode != ProfileMode::kSwap && !flags.forward_only;
    return absl::InternalError(absl::StrCat(
        "The step does not fit on the device. Use ", can_swap ? "--mode swap, or " : "",
        "a smaller batch.\n  cause: ", profile.status().message()));
  }
  LOWTIDE_RETURN_IF_ERROR(profile.status());
  if (!flags.output.empty()) LOWTIDE_RETURN_IF_ERROR(SaveProfile(*profile, flags.output));
  if (context.json) {
    PrintJson(*profile);
  } else {
    std::cout << ProfileText(*profile);
    if (!flags.output.empty()) std::cout << "\nWrote " << Printable(flags.output) << ".\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineProfile(Flags& flags) {
  auto given = std::make_shared<ProfileFlags>();
  AddModelFlags(flags, &given->model);
  flags.Text("--mode", &given->mode, "time, memory, or swap for a model that does not fit");
  flags.Switch("--forward-only", &given->forward_only, "Run forward alone, without gradients");
  flags.Text("-o,--output", &given->output, "Where to write the profile, as JSON");
  return [given](const Context& context) { return RunProfile(*given, context); };
}

}  // namespace lowtide::core
